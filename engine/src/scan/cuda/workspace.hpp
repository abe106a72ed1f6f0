#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "scan/cuda/chunks.hpp"
#include "scan/cuda/runtime.hpp"
#include "scan/square_sum.hpp"

namespace spikeguard::scanning {

/// The memory that the kernels use on one device, which must be current during every call.
///
/// Zeroing and scaling return before their kernel has read its table. So tables take turns in a
/// ring, and each has an event that says when the last work that needs it has ended.
class Workspace {
 public:
  /// Room for this many rows and chunks, and for some more.
  Workspace(std::size_t rows, std::size_t chunks)
      : most_rows_(std::bit_ceil(rows + spare)),
        most_chunks_(std::bit_ceil(chunks + spare)),
        host_tables_(pinned_array<TableRow>(ring * most_rows_)),
        device_tables_(device_array<TableRow>(ring * most_rows_)),
        chunk_sums_(device_array<SquareSum>(most_chunks_)),
        device_results_(device_array<SquareSum>(most_rows_)),
        host_results_(pinned_array<SquareSum>(most_rows_)) {
    for (CudaEvent& event : ended_) event = make_cuda_event();
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    for (const CudaEvent& event : ended_) cudaEventSynchronize(event.get());
  }

  std::size_t most_rows() const { return most_rows_; }
  std::size_t most_chunks() const { return most_chunks_; }
  SquareSum* chunk_sums() const { return chunk_sums_.get(); }
  SquareSum* device_results() const { return device_results_.get(); }
  SquareSum* host_results() const { return host_results_.get(); }

  /// The table as work on `stream` will find it. It is sent only if it is not there already.
  const TableRow* upload(std::span<const TableRow> table, cudaStream_t stream) {
    const bool is_there = stream == stream_ && table.size() <= rows_ &&
                          std::equal(table.begin(), table.end(), host_table());
    if (!is_there) {
      rows_ = 0;
      turn_ = (turn_ + 1) % ring;
      wait();  // Ended long ago, unless the ring has gone round with no scan.
      std::copy(table.begin(), table.end(), host_table());
      check_cuda(cudaMemcpyAsync(device_table(), host_table(), table.size_bytes(),
                                 cudaMemcpyHostToDevice, stream),
                 "send the list of tensors");
      stream_ = stream;
      rows_ = table.size();
    }
    return device_table();
  }

  /// Marks the end of the work that uses the last table...
  void mark_end() { check_cuda(cudaEventRecord(ended_[turn_].get(), stream_), "record an event"); }
  /// ...and waits for it.
  void wait() { check_cuda(cudaEventSynchronize(ended_[turn_].get()), "finish its queued work"); }

 private:
  static constexpr std::size_t ring = 8;
  static constexpr std::size_t spare = 256;

  TableRow* host_table() const { return host_tables_.get() + turn_ * most_rows_; }
  TableRow* device_table() const { return device_tables_.get() + turn_ * most_rows_; }

  std::size_t most_rows_;
  std::size_t most_chunks_;
  PinnedArray<TableRow> host_tables_;
  DeviceArray<TableRow> device_tables_;
  DeviceArray<SquareSum> chunk_sums_;
  DeviceArray<SquareSum> device_results_;
  PinnedArray<SquareSum> host_results_;
  std::array<CudaEvent, ring> ended_;
  // The last table.
  std::size_t turn_ = 0;
  std::size_t rows_ = 0;
  cudaStream_t stream_ = nullptr;
};

}  // namespace spikeguard::scanning
