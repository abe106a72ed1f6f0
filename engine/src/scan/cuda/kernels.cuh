#pragma once

// The kernels. There are no atomics and every sum has a fixed order, so a result depends only on
// the values, the sizes and each address modulo 16.

#include <cuda_runtime.h>

#include "scan/backends.hpp"

namespace spikeguard::scanning {
namespace {

constexpr unsigned warp_threads = 32;
constexpr unsigned block_threads = 256;
// A thread starts this many loads before it uses the first, to keep the memory busy.
constexpr unsigned packs_per_round = 4;
constexpr unsigned round_packs = block_threads * packs_per_round;
// The widest load that a thread can make. Its address must be a multiple of this.
constexpr unsigned pack_bytes = sizeof(uint4);

/// One row of the table that tells the kernels what to work on.
struct TableRow {
  char* data;
  std::size_t bytes;
  /// How many chunks the rows above have. For a row that is fetched, how many values.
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

  __device__ char* body() const { return data + head_bytes; }
  __device__ char* tail() const { return body() + std::size_t{packs} * pack_bytes; }
};

/// The chunk with this number, by binary search in a table whose rows are not empty.
__device__ Chunk find_chunk(const TableRow* table, unsigned rows, unsigned number) {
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

template <class Format>
struct Pack {
  static constexpr unsigned size = pack_bytes / sizeof(typename Format::Bits);
  typename Format::Bits elements[size];
};

// Gives each element outside the packs to one thread.
template <class Format, class Visitor>
__device__ void visit_edges(const Chunk& chunk, Visitor visit) {
  using Bits = typename Format::Bits;
  const unsigned offset = threadIdx.x * sizeof(Bits);
  if (offset < chunk.head_bytes) visit(*reinterpret_cast<Bits*>(chunk.data + offset));
  if (offset < chunk.tail_bytes) visit(*reinterpret_cast<Bits*>(chunk.tail() + offset));
}

// The sum of one round's squares in the format's own precision. It has at most 12 roundings in a
// row, and is of use only if `is_trustworthy`.
template <class Format>
__device__ double unchecked_sum(const uint4 (&packs)[packs_per_round]) {
  typename Format::Real sum = 0;
#pragma unroll
  for (unsigned k = 0; k < packs_per_round; ++k) {
    const auto pack = same_bits<Pack<Format>>(packs[k]);
    typename Format::Real part = 0;
#pragma unroll
    for (unsigned i = 0; i < Pack<Format>::size; ++i) {
      const auto value = Format::decode(pack.elements[i]);
      part += value * value;
    }
    sum += part;
  }
  return sum;
}

template <class Format>
__device__ bool all_zero(const uint4 (&packs)[packs_per_round]) {
  uint4 seen{};
#pragma unroll
  for (unsigned k = 0; k < packs_per_round; ++k) {
    seen = {seen.x | packs[k].x, seen.y | packs[k].y, seen.z | packs[k].z, seen.w | packs[k].w};
  }
  const auto pack = same_bits<Pack<Format>>(seen);
  typename Format::Bits without_signs = 0;
#pragma unroll
  for (unsigned i = 0; i < Pack<Format>::size; ++i) without_signs |= pack.elements[i] << 1;
  return without_signs == 0;
}

// This thread's share of a chunk.
template <class Format>
__device__ SquareSum sum_share(const Chunk& chunk) {
  SquareSum sum{};
  visit_edges<Format>(chunk, [&](typename Format::Bits bits) { sum.add<Format>(bits); });

  const auto* body = reinterpret_cast<const uint4*>(chunk.body());
  for (unsigned first = threadIdx.x; first < chunk.packs; first += round_packs) {
    uint4 packs[packs_per_round];
#pragma unroll
    for (unsigned k = 0; k < packs_per_round; ++k) {
      const unsigned index = first + k * block_threads;
      packs[k] = index < chunk.packs ? __ldg(body + index) : uint4{};
    }
    const double unchecked = unchecked_sum<Format>(packs);
    if (is_trustworthy<typename Format::Real>(unchecked)) {
      sum.medium += unchecked;
    } else if (!all_zero<Format>(packs)) {
      // Rare. It reads the packs again, so that the common path needs few registers.
#pragma unroll 1
      for (unsigned at = first; at < chunk.packs && at < first + round_packs; at += block_threads) {
        const auto pack = same_bits<Pack<Format>>(__ldg(body + at));
#pragma unroll
        for (unsigned i = 0; i < Pack<Format>::size; ++i) sum.add<Format>(pack.elements[i]);
      }
    }
  }
  return sum;
}

// Every thread of the block must call this, once.
__device__ void store_block_sum(SquareSum sum, SquareSum* result) {
  constexpr unsigned all_lanes = 0xffff'ffff;
  constexpr unsigned warps = block_threads / warp_threads;
  __shared__ SquareSum warp_sums[warps];
  for (unsigned distance = warp_threads / 2; distance > 0; distance /= 2) {
    sum += SquareSum{__shfl_down_sync(all_lanes, sum.small, distance),
                     __shfl_down_sync(all_lanes, sum.medium, distance),
                     __shfl_down_sync(all_lanes, sum.large, distance),
                     __shfl_down_sync(all_lanes, sum.non_finite, distance)};
  }
  if (threadIdx.x % warp_threads == 0) warp_sums[threadIdx.x / warp_threads] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < warps; ++warp) sum += warp_sums[warp];
  *result = sum;
}

// Replaces each element of this thread's share by `change(element)`, and writes only what differs.
template <class Format, class Change>
__device__ void change_share(const Chunk& chunk, Change change) {
  visit_edges<Format>(chunk, [&](typename Format::Bits& bits) { bits = change(bits); });
  auto* body = reinterpret_cast<uint4*>(chunk.body());
  for (unsigned index = threadIdx.x; index < chunk.packs; index += block_threads) {
    const uint4 before = body[index];
    auto pack = same_bits<Pack<Format>>(before);
#pragma unroll
    for (unsigned i = 0; i < Pack<Format>::size; ++i) pack.elements[i] = change(pack.elements[i]);
    const auto after = same_bits<uint4>(pack);
    if (after.x != before.x || after.y != before.y || after.z != before.z || after.w != before.w) {
      body[index] = after;
    }
  }
}

// One block for each chunk.
__global__ void __launch_bounds__(block_threads)
    sum_chunks(const TableRow* table, unsigned tensors, SquareSum* chunk_sums) {
  const Chunk chunk = find_chunk(table, tensors, blockIdx.x);
  const SquareSum share =
      with_format(chunk.type, [&](auto format) { return sum_share<decltype(format)>(chunk); });
  store_block_sum(share, chunk_sums + blockIdx.x);
}

// One block for each row. The rows after the tensors are fetched.
__global__ void __launch_bounds__(block_threads)
    sum_rows(const TableRow* table, unsigned tensors, const SquareSum* chunk_sums,
             SquareSum* results, double* values) {
  const TableRow row = table[blockIdx.x];
  if (blockIdx.x < tensors) {
    SquareSum share{};
    for (unsigned i = threadIdx.x; i < row.chunks(); i += block_threads) {
      share += chunk_sums[row.first_chunk + i];
    }
    store_block_sum(share, results + blockIdx.x);
    return;
  }
  with_format(row.type, [&](auto format) {
    using Format = decltype(format);
    const auto* elements = reinterpret_cast<const typename Format::Bits*>(row.data);
    for (std::size_t i = threadIdx.x; i < row.bytes / sizeof *elements; i += block_threads) {
      values[row.first_chunk + i] = Format::decode(elements[i]);
    }
  });
}

// These two take one thread, since their sums must have the host's order.
__global__ void add_up_on_device(const TallyPlan plan, const detail::Term* terms,
                                 const SquareSum* tensors, const double* values, double* sums) {
  add_up_tally(plan, terms, tensors, values, sums);
}

__global__ void judge_on_device(const detail::Forecast forecast, const double* sums,
                                detail::Tally* tally, float* is_held) {
  judge_tally(forecast, sums, *tally);
  *is_held = tally->has_passed ? 0 : 1;
}

__global__ void __launch_bounds__(block_threads)
    zero_chunks(const TableRow* table, unsigned tensors) {
  const Chunk chunk = find_chunk(table, tensors, blockIdx.x);
  with_format(chunk.type, [&](auto format) {
    using Format = decltype(format);
    using Bits = typename Format::Bits;
    change_share<Format>(chunk, [](Bits bits) { return is_finite<Format>(bits) ? bits : Bits{}; });
  });
}

__device__ void scale_chunk(const TableRow* table, unsigned tensors, double factor) {
  const Chunk chunk = find_chunk(table, tensors, blockIdx.x);
  with_format(chunk.type, [&](auto format) {
    using Format = decltype(format);
    using Bits = typename Format::Bits;
    const auto narrow = static_cast<typename Format::Real>(factor);
    if (fits_float(factor)) {
      change_share<Format>(chunk, [narrow](Bits bits) { return scaled<Format>(bits, narrow); });
    } else {
      change_share<Format>(chunk, [factor](Bits bits) { return scaled<Format>(bits, factor); });
    }
  });
}

__global__ void __launch_bounds__(block_threads)
    scale_chunks(const TableRow* table, unsigned tensors, double factor) {
  scale_chunk(table, tensors, factor);
}

__global__ void __launch_bounds__(block_threads)
    clip_chunks(const TableRow* table, unsigned tensors, const detail::Tally* tally) {
  if (tally->clip_factor != 1) scale_chunk(table, tensors, tally->clip_factor);
}

}  // namespace
}  // namespace spikeguard::scanning
