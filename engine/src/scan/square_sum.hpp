#pragma once

#include <cmath>
#include <cstdint>

#include "scan/element.hpp"

namespace spikeguard::scanning {

/// A sum of squares that neither overflows nor underflows, and a count of what was left out of it.
/// Blue's algorithm: very small and very large values are summed apart, scaled by powers of two.
/// It has no constructor, so that it can live in CUDA's shared memory: write `SquareSum sum{}`.
struct SquareSum {
  double small;
  double medium;
  double large;
  std::int64_t non_finite;

  static constexpr double shift = 0x1p600;

  template <class Format>
  SPIKEGUARD_ANYWHERE void add(typename Format::Bits bits) {
    if (!is_finite<Format>(bits)) {
      ++non_finite;
      return;
    }
    const double value = Format::decode(bits);
    const double magnitude = value < 0 ? -value : value;
    if (sizeof bits == sizeof value && magnitude > 0x1p450) {
      large += (value / shift) * (value / shift);
    } else if (sizeof bits == sizeof value && magnitude < 0x1p-450) {
      small += (value * shift) * (value * shift);
    } else {
      medium += value * value;
    }
  }

  SPIKEGUARD_ANYWHERE void operator+=(const SquareSum& other) {
    small += other.small;
    medium += other.medium;
    large += other.large;
    non_finite += other.non_finite;
  }

  double norm() const {
    if (large > 0) return std::hypot(std::sqrt(large) * shift, std::sqrt(medium));
    if (small > 0) return std::hypot(std::sqrt(small) / shift, std::sqrt(medium));
    return std::sqrt(medium);
  }
};

/// Both scans first square and add in a format's own `Real`, with no check on any element. Such a
/// sum of up to 2^17 squares can go into `medium` if it lies in this range: a NaN, an infinity or
/// an overflow would have taken it out, and what underflowed is too little to matter.
template <class Real>
SPIKEGUARD_ANYWHERE bool is_trustworthy(double sum) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    return sum >= 0x1p-100 && sum <= 0x1p200;
  } else {
    return sum >= 0x1p-900 && sum <= 0x1p900;
  }
}

}  // namespace spikeguard::scanning
