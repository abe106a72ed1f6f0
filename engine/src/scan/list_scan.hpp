#pragma once

#include <bit>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "scan/backends.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::scanning {

inline bool same_elements(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.size == b.size && a.type == b.type && a.cuda_device == b.cuda_device;
}

/// Finds the views of a list that repeat an earlier one. A hash table of indices with linear
/// probing, because the standard containers allocate for every item at every step.
class RepeatFinder {
 public:
  /// Begins a list of `size` views.
  void reset(std::size_t size) {
    slots_.assign(std::bit_ceil(2 * size + 2), vacant);
    shift_ = 64 - std::countr_zero(slots_.size());
  }

  /// The first index given so far whose view has the same elements, or else `index`.
  std::size_t first(std::span<const TensorView> views, std::size_t index) {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    const TensorView& view = views[index];
    std::size_t slot = (reinterpret_cast<std::uintptr_t>(view.data) * golden_ratio) >> shift_;
    for (; slots_[slot] != vacant; slot = (slot + 1) & (slots_.size() - 1)) {
      if (same_elements(views[slots_[slot]], view)) return slots_[slot];
    }
    return slots_[slot] = index;
  }

 private:
  static constexpr std::size_t vacant = SIZE_MAX;
  std::vector<std::size_t> slots_;
  int shift_ = 0;
};

/// Shares a list of views between the two backends, and collects what they find. Scanner and
/// StepScan are made of it.
struct ListScan {
  /// Leaves out empty views and repeats.
  void sort(std::span<const TensorView> tensors) {
    on_cpu.clear();
    on_cuda.clear();
    originals.resize(tensors.size());
    repeats.reset(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const TensorView& view = tensors[i];
      originals[i] = i;
      if (view.size == 0) continue;
      if (view.data == nullptr) {
        throw InputError("tensor " + std::to_string(i) + " has elements but no data");
      }
      originals[i] = repeats.first(tensors, i);
      if (originals[i] == i) (view.cuda_device ? on_cuda : on_cpu).push_back(i);
    }
  }

  /// Queues the work of the devices, and does that of the host meanwhile.
  void start(std::span<const TensorView> tensors, std::span<const TensorView> fetched) {
    const DefaultFloatMode mode;
    sort(tensors);
    read_host_values(fetched);
    sums.assign(tensors.size(), {});
    if (uses_cuda()) cuda().start({tensors, on_cuda}, {fetched, fetched_on_cuda});
    cpu.scan({tensors, on_cpu}, sums);
  }

  void finish() {
    const DefaultFloatMode mode;
    if (uses_cuda()) cuda().finish(sums, values);
    norms.resize(sums.size());
    for (std::size_t i = 0; i < sums.size(); ++i) norms[i] = sums[originals[i]].norm();
  }

  void read_host_values(std::span<const TensorView> fetched) {
    fetched_on_cuda.clear();
    values.clear();
    for (std::size_t i = 0; i < fetched.size(); ++i) {
      const TensorView& view = fetched[i];
      const std::size_t first = values.size();
      values.resize(first + view.size);
      if (view.cuda_device && view.size > 0) fetched_on_cuda.push_back(i);
      if (view.cuda_device) continue;
      with_format(view.type, [&](auto format) {
        typename decltype(format)::Bits bits;
        for (std::size_t at = 0; at < view.size; ++at) {
          std::memcpy(&bits, static_cast<const char*>(view.data) + (at * sizeof bits), sizeof bits);
          values[first + at] = format.decode(bits);
        }
      });
    }
  }

  void set_threads(int threads) {
    if (threads < 1) {
      throw InputError("threads is " + std::to_string(threads) + ", but must be at least 1");
    }
    cpu.set_threads(threads);
  }

  bool uses_cuda() const { return !on_cuda.empty() || !fetched_on_cuda.empty(); }

  CudaScan& cuda() {
    if (!cuda_scan) cuda_scan = CudaScan::create();
    return *cuda_scan;
  }

  CpuScan cpu;
  std::unique_ptr<CudaScan> cuda_scan;
  RepeatFinder repeats;
  /// For each view, the index of the first that has the same elements.
  std::vector<std::size_t> originals;
  std::vector<std::size_t> on_cpu;
  std::vector<std::size_t> on_cuda;
  std::vector<std::size_t> fetched_on_cuda;
  std::vector<SquareSum> sums;
  std::vector<double> norms;
  std::vector<double> values;
};

}  // namespace spikeguard::scanning
