#pragma once

// What is done to one element, and how squares are added up. The CPU and CUDA scans share this
// file.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "spikeguard/scan.hpp"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define SPIKEGUARD_ANYWHERE __host__ __device__
#else
#define SPIKEGUARD_ANYWHERE
#endif

namespace spikeguard::scanning {

template <class To, class From>
SPIKEGUARD_ANYWHERE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A format is stored as `Bits` and computed with as `Real`. `encode` rounds to nearest, ties to
// even. An element whose `exponent` bits are all set is NaN or infinite.

struct Fp64 {
  using Bits = std::uint64_t;
  using Real = double;
  static constexpr Bits exponent = 0x7ff0'0000'0000'0000;
  SPIKEGUARD_ANYWHERE static Real decode(Bits bits) { return same_bits<Real>(bits); }
  SPIKEGUARD_ANYWHERE static Bits encode(Real value) { return same_bits<Bits>(value); }
};

struct Fp32 {
  using Bits = std::uint32_t;
  using Real = float;
  static constexpr Bits exponent = 0x7f80'0000;
  SPIKEGUARD_ANYWHERE static Real decode(Bits bits) { return same_bits<Real>(bits); }
  SPIKEGUARD_ANYWHERE static Bits encode(Real value) { return same_bits<Bits>(value); }
};

struct Bf16 {
  using Bits = std::uint16_t;
  using Real = float;
  static constexpr Bits exponent = 0x7f80;
  static constexpr Bits quiet_nan = 0x7fc0;

  SPIKEGUARD_ANYWHERE static Real decode(Bits bits) {
    return Fp32::decode(std::uint32_t{bits} << 16);
  }
  SPIKEGUARD_ANYWHERE static Bits encode(Real value) {
    const std::uint32_t wide = Fp32::encode(value);
    if ((wide & 0x7fff'ffff) > Fp32::exponent) return quiet_nan;
    return static_cast<Bits>((wide + 0x7fff + ((wide >> 16) & 1)) >> 16);
  }
};

struct Fp16 {
  using Bits = std::uint16_t;
  using Real = float;
  static constexpr Bits exponent = 0x7c00;
  static constexpr Bits quiet_nan = 0x7e00;

  SPIKEGUARD_ANYWHERE static Real decode(Bits bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const std::uint32_t magnitude = bits & 0x7fffU;
    std::uint32_t wide = (magnitude << 13) + rebias;
    if (magnitude < 0x400) wide = Fp32::encode(static_cast<float>(magnitude) * 0x1p-24F);
    if (magnitude >= exponent) wide |= Fp32::exponent;
    return Fp32::decode(wide | (bits & 0x8000U) << 16);
#endif
  }

  SPIKEGUARD_ANYWHERE static Bits encode(Real value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const std::uint32_t wide = Fp32::encode(value) & 0x7fff'ffff;
    const float magnitude = Fp32::decode(wide);
    std::uint32_t bits = quiet_nan;
    if (magnitude < 0x1p-14F) {
      // Floats from 0.5 on are as far apart as subnormal halves, so the addition rounds.
      bits = Fp32::encode(magnitude + 0.5F) - Fp32::encode(0.5F);
    } else if (magnitude < 0x1p16F) {
      bits = (wide - rebias + 0xfff + ((wide >> 13) & 1)) >> 13;
    } else if (wide <= Fp32::exponent) {
      bits = exponent;
    }
    return static_cast<Bits>(bits | ((Fp32::encode(value) >> 16) & 0x8000));
#endif
  }

  static constexpr std::uint32_t rebias = (127 - 15) << 23;
};

/// Calls `visit` with the format of `type`.
template <class Visitor>
SPIKEGUARD_ANYWHERE auto with_format(ScalarType type, Visitor visit) {
  if (type == ScalarType::fp32) return visit(Fp32{});
  if (type == ScalarType::bf16) return visit(Bf16{});
  if (type == ScalarType::fp16) return visit(Fp16{});
  return visit(Fp64{});
}

SPIKEGUARD_ANYWHERE constexpr std::size_t element_bytes(ScalarType type) {
  if (type == ScalarType::fp64) return 8;
  return type == ScalarType::fp32 ? 4 : 2;
}

template <class Format>
SPIKEGUARD_ANYWHERE bool is_finite(typename Format::Bits bits) {
  return (bits & Format::exponent) != Format::exponent;
}

/// Whether a factor keeps its precision as a float. The one that clips a norm of 1e40 does not.
SPIKEGUARD_ANYWHERE inline bool fits_float(double factor) {
  const double magnitude = factor < 0 ? -factor : factor;
  return magnitude == 0 || (magnitude >= 0x1p-126 && magnitude <= 0x1p127);
}

/// Multiplies in the precision of `factor`. With a float, that is bit for bit what torch does.
template <class Format, class Factor>
SPIKEGUARD_ANYWHERE typename Format::Bits scaled(typename Format::Bits bits, Factor factor) {
  return Format::encode(static_cast<typename Format::Real>(Format::decode(bits) * factor));
}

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
