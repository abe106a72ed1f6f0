#pragma once

#include <initializer_list>

namespace spikeguard::test {

/// Whether these are an enum's first values, in this order. More may follow.
template <class Enum>
constexpr bool numbered_from_zero(std::initializer_list<Enum> values) {
  int number = 0;
  for (const Enum value : values) {
    if (static_cast<int>(value) != number++) return false;
  }
  return true;
}

}  // namespace spikeguard::test
