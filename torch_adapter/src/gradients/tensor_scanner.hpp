#pragma once

#include <memory>
#include <optional>
#include <span>

#include <ATen/core/Tensor.h>

#include "spikeguard/scan.hpp"

namespace spikeguard {

/// The engine's Scanner for LibTorch tensors of any layout, type and device, on as many threads
/// as LibTorch may use. Undefined and empty tensors are passed over, and a tensor that appears
/// twice counts once. What no kernel can take goes through ordinary torch operations.
class TensorScanner {
 public:
  /// `use_kernels` off sends everything through torch operations.
  explicit TensorScanner(bool use_kernels = true);
  TensorScanner(const TensorScanner&) = delete;
  TensorScanner& operator=(const TensorScanner&) = delete;
  ~TensorScanner();

  /// Indices in the result and in `norms` are those of `tensors`. `scalars` have one element each,
  /// and are fetched in the same wait for the device.
  ScanResult scan(std::span<const at::Tensor> tensors, std::span<const at::Tensor> scalars = {});
  std::span<const double> norms() const;
  std::span<const double> scalars() const;
  /// The type of a device whose tensors have gone through torch operations, if any has.
  std::optional<c10::DeviceType> slow_device() const;

  void zero_non_finite(std::span<const at::Tensor> tensors);
  void scale(std::span<const at::Tensor> tensors, double factor);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
