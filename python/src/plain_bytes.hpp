#pragma once

#include <cstring>
#include <type_traits>

#include <nanobind/nanobind.h>

#include "spikeguard/errors.hpp"

namespace spikeguard::python {

/// A struct that one extension has handed to the other. They share no types.
template <class Struct>
Struct from_bytes(nanobind::handle object) {
  static_assert(std::is_trivially_copyable_v<Struct>);
  const auto bytes = nanobind::cast<nanobind::bytes>(object);
  if (bytes.size() != sizeof(Struct))
    throw Error("spikeguard's extensions are of different builds");
  Struct value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

}  // namespace spikeguard::python
