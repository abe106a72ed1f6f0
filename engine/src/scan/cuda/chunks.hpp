#pragma once

// How tensors are cut up for the GPU: one block of threads takes one chunk of one tensor.

#include <cstddef>
#include <cstdint>

#include "scan/element.hpp"

namespace spikeguard::scanning {

inline constexpr unsigned chunk_bytes = 64 << 10;
/// The widest load that a thread can make. Its address must be a multiple of this.
inline constexpr unsigned pack_bytes = 16;

/// One row of the table that tells the kernels what to work on.
struct TableRow {
  char* data;
  std::size_t bytes;
  /// How many chunks the rows above have.
  unsigned first_chunk;
  ScalarType type;

  SPIKEGUARD_ANYWHERE unsigned chunks() const {
    return static_cast<unsigned>((bytes + chunk_bytes - 1) / chunk_bytes);
  }
  bool operator==(const TableRow&) const = default;
};

/// A run of aligned packs, with the few elements before and after it.
struct Chunk {
  char* data;
  unsigned head_bytes;
  unsigned packs;
  unsigned tail_bytes;
  ScalarType type;

  SPIKEGUARD_ANYWHERE char* body() const { return data + head_bytes; }
  SPIKEGUARD_ANYWHERE char* tail() const { return body() + std::size_t{packs} * pack_bytes; }
};

/// The chunk with this number, by binary search in a table whose rows are not empty.
SPIKEGUARD_ANYWHERE inline Chunk find_chunk(const TableRow* table, unsigned rows, unsigned number) {
  unsigned low = 0;
  unsigned high = rows;
  while (high - low > 1) {
    const unsigned middle = low + (high - low) / 2;
    if (table[middle].first_chunk <= number) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const TableRow row = table[low];
  const std::size_t offset = std::size_t{number - row.first_chunk} * chunk_bytes;
  const std::size_t left = row.bytes - offset;
  const unsigned bytes = left < chunk_bytes ? static_cast<unsigned>(left) : chunk_bytes;

  char* data = row.data + offset;
  const auto to_boundary =
      static_cast<unsigned>((0 - reinterpret_cast<std::uintptr_t>(data)) % pack_bytes);
  const unsigned head = to_boundary < bytes ? to_boundary : bytes;
  return {data, head, (bytes - head) / pack_bytes, (bytes - head) % pack_bytes, row.type};
}

}  // namespace spikeguard::scanning
