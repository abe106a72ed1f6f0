#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

namespace spikeguard {

/// The scan in ordinary torch operations, for strided real tensors that no kernel can take. It
/// works on a slice at a time, so its temporaries stay small, and needs no doubles on the device.
class OperatorScan {
 public:
  void clear();
  /// These two queue work on the tensor's device, and do not wait for it.
  void add_tensor(std::size_t index, const at::Tensor& tensor);
  void add_scalar(std::size_t index, const at::Tensor& scalar);

  /// Waits once for each device. Stores each norm, count and value under the index it came with;
  /// the norms and counts must be 0 before.
  void finish(std::span<double> norms, std::span<std::int64_t> non_finite,
              std::span<double> scalars);

  static void zero_non_finite(const at::Tensor& tensor);
  static void scale(const at::Tensor& tensor, double factor);

 private:
  struct Answer {
    std::size_t index = 0;
    /// A scalar's value; or a slice's peak, sum of squares in units of it, and bad elements.
    at::Tensor numbers;
  };
  std::vector<Answer> answers_;
};

}  // namespace spikeguard
