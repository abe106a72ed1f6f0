#pragma once

#include <cstddef>
#include <span>

#include "spikeguard/scan.hpp"

namespace spikeguard::scanning {

/// The views that fall to one backend: those at `indices`. None is empty, and none a repeat.
struct Selection {
  std::span<const TensorView> views;
  std::span<const std::size_t> indices;
};

}  // namespace spikeguard::scanning
