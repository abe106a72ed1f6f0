#include "scan/cpu_scan.hpp"

#include <algorithm>
#include <atomic>

#include "scan/float_mode.hpp"

namespace spikeguard::scanning {

void CpuScan::cut(Selection tensors) {
  parts_.clear();
  task_starts_.clear();
  std::size_t task_bytes = piece_bytes;
  for (const std::size_t index : tensors.indices) {
    const TensorView& view = tensors.views[index];
    const std::size_t bytes = view.size * element_bytes(view.type);
    for (std::size_t offset = 0; offset < bytes; offset += piece_bytes) {
      if (task_bytes >= piece_bytes) {
        task_starts_.push_back(parts_.size());
        task_bytes = 0;
      }
      const Piece piece{static_cast<std::byte*>(view.data) + offset,
                        std::min(piece_bytes, bytes - offset), view.type};
      parts_.push_back({piece, index});
      task_bytes += piece.bytes;
    }
  }
  task_starts_.push_back(parts_.size());
}

template <class Kernel>
void CpuScan::for_each_part(Selection tensors, Kernel kernel) {
  // One thread reads this much in about the time that it takes to wake another.
  constexpr std::size_t tasks_worth_sharing = 4;
  cut(tensors);
  const std::size_t tasks = task_starts_.size() - 1;
  if (tasks == 0) return;

  std::atomic<std::size_t> next_task = 0;
  auto work = [&] {
    const DefaultFloatMode mode;
    for (std::size_t task = next_task++; task < tasks; task = next_task++) {
      for (std::size_t i = task_starts_[task]; i < task_starts_[task + 1]; ++i) kernel(parts_[i]);
    }
  };
  // All threads or one: GCC's OpenMP runtime ends the threads that a smaller team leaves out.
  team_.run(
      tasks < tasks_worth_sharing ? 1 : threads_,
      [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
}

void CpuScan::scan(Selection tensors, std::span<SquareSum> sums) {
  for_each_part(tensors, [](Part& part) { part.sum = sum_squares(part.piece); });
  for (const Part& part : parts_) sums[part.tensor] += part.sum;
}

void CpuScan::zero_non_finite(Selection tensors) {
  for_each_part(tensors, [](const Part& part) { scanning::zero_non_finite(part.piece); });
}

void CpuScan::scale(Selection tensors, double factor) {
  for_each_part(tensors, [factor](const Part& part) { scanning::scale(part.piece, factor); });
}

}  // namespace spikeguard::scanning
