#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "scan/cpu_kernels.hpp"
#include "scan/selection.hpp"
#include "scan/thread_team.hpp"

namespace spikeguard::scanning {

/// Cuts tensors in host memory into pieces and shares those among threads. The cuts depend on the
/// sizes alone and the pieces are added in order, so no result depends on the threads.
class CpuScan {
 public:
  void set_threads(int threads) { threads_ = threads; }

  /// Adds each tensor's sum to the element of `sums` with its index.
  void scan(Selection tensors, std::span<SquareSum> sums);
  void zero_non_finite(Selection tensors);
  void scale(Selection tensors, double factor);

 private:
  struct Part {
    Piece piece;
    std::size_t tensor = 0;
    SquareSum sum{};
  };

  template <class Kernel>
  void for_each_part(Selection tensors, Kernel kernel);
  void cut(Selection tensors);

  int threads_ = 1;
  ThreadTeam team_;
  std::vector<Part> parts_;
  /// A thread takes one task at a time: a full piece, or small ones that add up to as much.
  std::vector<std::size_t> task_starts_;
};

}  // namespace spikeguard::scanning
