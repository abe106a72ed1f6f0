#pragma once

#include <optional>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "spikeguard/communicator.hpp"

namespace spikeguard {

/// Replaces each parameter's gradient by its mean over the ranks. Which transfers are made depends
/// only on the parameters, so ranks may differ in which gradients they have.
class Averaging {
 public:
  explicit Averaging(Communicator& communicator) : communicator_(communicator) {}

  /// Whether the same of them have a gradient as when the ranks last compared that.
  bool is_as_before(std::span<const at::Tensor> parameters) const;
  /// Collective. If that holds on all ranks, they need not compare again.
  void average(std::span<const at::Tensor> parameters, bool are_all_as_before = false);

 private:
  struct Bucket;

  Bucket pack(std::span<const at::Tensor> gradients, std::int64_t size);
  void sum_and_unpack(const Bucket& bucket);
  bool goes_directly(const at::Tensor& flat);

  Communicator& communicator_;
  /// For each parameter, 1 if this rank had a gradient, and how many ranks had one.
  std::vector<double> held_;
  std::vector<double> holders_;
  at::Tensor host_memory_;
  std::optional<bool> takes_cuda_memory_;
};

/// Collective. Gives every rank the values that rank 0 has.
void broadcast_values(std::span<const at::Tensor> tensors, Communicator& communicator);

}  // namespace spikeguard
