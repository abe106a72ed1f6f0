#pragma once

#include <functional>
#include <string>

#include <ATen/core/Tensor.h>

#include "probes/suspects.hpp"

namespace spikeguard::probes {

/// The floating-point values of a tensor in a form that reductions take. Undefined where it has
/// none: for integer, empty and undefined tensors.
at::Tensor floating_values(const at::Tensor& tensor);

/// The L2 norms along the last dimension, in single precision at least.
at::Tensor row_norms(const at::Tensor& values);

/// One pass over a finite tensor. Waits for the device.
Census take_census(const at::Tensor& tensor);

/// A finding with the shape, counts and first indices filled in.
Finding measure(const at::Tensor& tensor, const Census& census);

/// Visits each tensor in tuples, lists and dictionaries, with keys such as "batch.audio[1]".
void for_each_tensor(const c10::IValue& value, const std::string& key,
                     const std::function<void(const at::Tensor&, const std::string&)>& visit);

}  // namespace spikeguard::probes
