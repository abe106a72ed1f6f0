#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace spikeguard {

enum class ScalarType { fp32, fp64, fp16, bf16 };

/// `size` elements that lie side by side. The view owns nothing.
struct TensorView {
  void* data = nullptr;
  std::size_t size = 0;
  ScalarType type = ScalarType::fp32;
  /// The CUDA device that holds the data; empty for host memory.
  std::optional<int> cuda_device;
  /// The cudaStream_t on which the data is produced.
  void* stream = nullptr;
};

struct ScanResult {
  /// The L2 norm of the finite elements, right to one part in a million.
  double norm = 0;
  /// How many elements are NaN or infinite.
  std::int64_t non_finite = 0;
  /// The index of the first tensor that holds one.
  std::optional<std::size_t> first_non_finite;
};

/// Reads and changes lists of tensors in place. It keeps its working memory between calls, and is
/// not thread-safe.
class Scanner {
 public:
  Scanner();
  Scanner(Scanner&& other) noexcept;
  Scanner& operator=(Scanner&& other) noexcept;
  ~Scanner();

  /// Whether views of CUDA memory can be taken: the kernels were built, and this machine's devices
  /// and driver can run them. It starts the driver, so ask only when you hold such memory.
  static bool has_cuda();

  /// The most threads that a call may use; 1 at first. No result depends on it. The threads are
  /// OpenMP's, which LibTorch uses too. A child of `fork` uses only the calling thread.
  void set_threads(int threads);

  /// One pass over all tensors. `scalars` are views of one element each, such as losses, that are
  /// fetched in the same wait for the device. A view that repeats an earlier one counts once.
  ScanResult scan(std::span<const TensorView> tensors, std::span<const TensorView> scalars = {});
  /// The norm of each tensor of the last scan. A repeat has the norm of its original.
  std::span<const double> norms() const;
  /// The values of the scalars of the last scan.
  std::span<const double> scalars() const;

  /// Sets every NaN and infinity to 0. Does not wait for a device.
  void zero_non_finite(std::span<const TensorView> tensors);
  /// Multiplies every element by `factor`. Does not wait for a device.
  void scale(std::span<const TensorView> tensors, double factor);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
