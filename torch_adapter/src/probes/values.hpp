#pragma once

// What the probes read from tensors.

#include <cstdint>
#include <functional>
#include <string>

#include <ATen/core/Tensor.h>

#include "spikeguard/anomaly.hpp"

namespace spikeguard::probes {

/// How many elements of a tensor are NaN, +inf and -inf.
struct BadCounts {
  std::int64_t nans = 0;
  std::int64_t positive = 0;
  std::int64_t negative = 0;

  bool clean() const { return !alarming() && negative == 0; }
  /// It holds something that no attention mask does.
  bool alarming() const { return nans > 0 || positive > 0; }
};

/// The floating-point values of a tensor in a form that reductions take. Undefined where it has
/// none: for integer, empty and undefined tensors.
at::Tensor floating_values(const at::Tensor& tensor);

/// The L2 norms along the last dimension, in single precision at least.
at::Tensor row_norms(const at::Tensor& values);

/// One pass over a finite tensor. Waits for the device.
BadCounts count_bad_values(const at::Tensor& tensor);

/// A finding with the shape, counts and first indices filled in.
Finding measure(const at::Tensor& tensor, const BadCounts& counts);

/// Visits each tensor in tuples, lists and dictionaries, with keys such as "batch.audio[1]".
void for_each_tensor(const c10::IValue& value, const std::string& key,
                     const std::function<void(const at::Tensor&, const std::string&)>& visit);

}  // namespace spikeguard::probes
