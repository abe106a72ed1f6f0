#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "scan/cuda/kernels.cuh"
#include "scan/cuda/runtime.hpp"

namespace spikeguard::scanning {
namespace {

/// How much of each a call needs.
struct Room {
  std::size_t rows = 0;
  std::size_t chunks = 0;
  std::size_t values = 0;
};

/// What comes back from a scan, in one block: a tally, each tensor's sum, then the values.
struct Results {
  char* block = nullptr;
  std::size_t tensors = 0;

  static std::size_t bytes(std::size_t tensors, std::size_t values) {
    return sizeof(detail::Tally) + (tensors * sizeof(SquareSum)) + (values * sizeof(double));
  }
  detail::Tally* tally() const { return reinterpret_cast<detail::Tally*>(block); }
  SquareSum* sums() const { return reinterpret_cast<SquareSum*>(block + bytes(0, 0)); }
  double* values() const { return reinterpret_cast<double*>(block + bytes(tensors, 0)); }
};

/// The memory that the kernels use on one device, which must be current during every call.
///
/// Zeroing and scaling return before their kernel has read its table. So tables take turns in a
/// ring, and each has an event that says when the last work that needs it has ended.
class Workspace {
 public:
  /// With some more room than is asked for.
  explicit Workspace(const Room& needed)
      : room_{std::bit_ceil(needed.rows + spare), std::bit_ceil(needed.chunks + spare),
              std::bit_ceil(needed.values + spare)},
        host_tables_(pinned_array<TableRow>(ring * room_.rows)),
        device_tables_(device_array<TableRow>(ring * room_.rows)),
        chunk_sums_(device_array<SquareSum>(room_.chunks)),
        device_results_(device_array<char>(Results::bytes(room_.rows, room_.values))),
        host_results_(pinned_array<char>(Results::bytes(room_.rows, room_.values))),
        arrived_(make_cuda_event()) {
    for (CudaEvent& event : ended_) event = make_cuda_event();
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    for (const CudaEvent& event : ended_) cudaEventSynchronize(event.get());
  }

  const Room& room() const { return room_; }
  SquareSum* chunk_sums() const { return chunk_sums_.get(); }
  Results on_device(std::size_t tensors) const { return {device_results_.get(), tensors}; }
  Results on_host(std::size_t tensors) const { return {host_results_.get(), tensors}; }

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

  /// Once in a scan. The last scan's were read before its results came back.
  const detail::Term* upload(std::span<const detail::Term> terms) {
    if (terms.size() > most_terms_) {
      const std::size_t count = std::bit_ceil(terms.size() + spare);
      most_terms_ = 0;
      host_terms_ = pinned_array<detail::Term>(count);
      device_terms_ = device_array<detail::Term>(count);
      most_terms_ = count;
    }
    if (terms.empty()) return nullptr;
    std::copy(terms.begin(), terms.end(), host_terms_.get());
    check_cuda(cudaMemcpyAsync(device_terms_.get(), host_terms_.get(), terms.size_bytes(),
                               cudaMemcpyHostToDevice, stream_),
               "send the list of observed values");
    return device_terms_.get();
  }

  /// Queues the copy of the results. What is queued later does not delay `await_results`.
  void send_results(std::size_t bytes) {
    check_cuda(cudaMemcpyAsync(host_results_.get(), device_results_.get(), bytes,
                               cudaMemcpyDeviceToHost, stream_),
               "fetch the results of the scan");
    check_cuda(cudaEventRecord(arrived_.get(), stream_), "record an event");
  }
  void await_results() { check_cuda(cudaEventSynchronize(arrived_.get()), "finish the scan"); }

  /// Marks the end of the work that uses the last table...
  void mark_end() { check_cuda(cudaEventRecord(ended_[turn_].get(), stream_), "record an event"); }
  /// ...and waits for it.
  void wait() { check_cuda(cudaEventSynchronize(ended_[turn_].get()), "finish its queued work"); }

 private:
  static constexpr std::size_t ring = 8;
  static constexpr std::size_t spare = 256;

  TableRow* host_table() const { return host_tables_.get() + turn_ * room_.rows; }
  TableRow* device_table() const { return device_tables_.get() + turn_ * room_.rows; }

  Room room_;
  PinnedArray<TableRow> host_tables_;
  DeviceArray<TableRow> device_tables_;
  DeviceArray<SquareSum> chunk_sums_;
  DeviceArray<char> device_results_;
  PinnedArray<char> host_results_;
  CudaEvent arrived_;
  std::size_t most_terms_ = 0;
  PinnedArray<detail::Term> host_terms_;
  DeviceArray<detail::Term> device_terms_;
  std::array<CudaEvent, ring> ended_;
  // The last table.
  std::size_t turn_ = 0;
  std::size_t rows_ = 0;
  cudaStream_t stream_ = nullptr;
};

}  // namespace
}  // namespace spikeguard::scanning
