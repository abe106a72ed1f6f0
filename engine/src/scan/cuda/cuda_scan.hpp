#pragma once

#include <memory>
#include <span>

#include "scan/selection.hpp"
#include "scan/square_sum.hpp"

namespace spikeguard::scanning {

/// The scan of tensors in CUDA memory. All work goes onto the streams that the views name. It
/// throws Error if CUDA fails. CMake builds cuda_scan.cu, or absent.cpp where there is no nvcc.
class CudaScan {
 public:
  /// Whether the kernels were built, and every visible device and its driver can run them.
  static bool available();
  /// Throws InputError, with the reason, if not.
  static std::unique_ptr<CudaScan> create();

  CudaScan() = default;
  CudaScan(const CudaScan&) = delete;
  CudaScan& operator=(const CudaScan&) = delete;
  virtual ~CudaScan() = default;

  /// Queues the scan and the copy of its results.
  virtual void start(Selection tensors, Selection scalars) = 0;
  /// Waits for them, and stores each under the index of its view.
  virtual void finish(std::span<SquareSum> sums, std::span<double> scalars) = 0;

  virtual void zero_non_finite(Selection tensors) = 0;
  virtual void scale(Selection tensors, double factor) = 0;
};

}  // namespace spikeguard::scanning
