#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "scan/square_sum.hpp"

namespace spikeguard::scanning {

/// The most that a kernel takes at once. It stays in cache for the rare second look.
inline constexpr std::size_t piece_bytes = std::size_t{256} << 10;

/// Part of a tensor in host memory, at any address.
struct Piece {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  ScalarType type = ScalarType::fp32;
};

// These run on the best instruction set that the CPU has, and need the default floating-point
// mode: no flushing to zero.
SquareSum sum_squares(const Piece& piece);
void zero_non_finite(const Piece& piece);
void scale(const Piece& piece, double factor);

/// The Highway targets that were compiled and that this CPU can run, best first.
std::vector<std::int64_t> cpu_targets();

}  // namespace spikeguard::scanning
