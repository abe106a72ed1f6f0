#pragma once

#include <span>

#include <ATen/core/Tensor.h>

#include "spikeguard/communicator.hpp"

namespace spikeguard {

/// Collective. Replaces each parameter's gradient by its mean over the ranks. Which transfers are
/// made depends only on the parameters, so ranks may differ in which gradients they have.
/// `bucket` is working memory that the caller may keep between calls.
void average_in_buckets(std::span<const at::Tensor> parameters, Communicator& communicator,
                        at::Tensor& bucket);

/// Collective. Gives every rank the values that rank 0 has.
void broadcast_values(std::span<const at::Tensor> tensors, Communicator& communicator);

}  // namespace spikeguard
