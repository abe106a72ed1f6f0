#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "probes/values.hpp"

namespace torch::autograd {
struct Node;
}

namespace spikeguard::probes {

/// What the name of an operator says about the NaNs and infinities that it meets.
struct OperatorTraits {
  /// Its result is uninitialised memory, which can hold old NaNs.
  bool allocates = false;
  /// It writes into its first tensor.
  bool in_place = false;
  /// It writes all of that tensor, and reads none of it.
  bool overwrites = false;
  /// It writes chosen elements of that tensor, and does not look at the rest.
  bool patches = false;
  /// It writes a given constant.
  bool fills = false;
  /// It picks among values, so what it leaves out was not wanted.
  bool selects = false;
  /// Masks of -inf are built this way from finite values: log(0), or a cast or sum of the lowest.
  bool builds_masks = false;
  /// It takes -inf for a mask.
  bool normalizes = false;
  /// It also turns the mask into zeros, so an infinity in its result is another one.
  bool absorbs_masks = false;
  bool multiplies_matrices = false;
  bool embeds = false;
};

/// An operator that the user's code called. Those that it calls in turn are not reported.
struct Call {
  std::string_view name;
  OperatorTraits traits;
  /// An `out=` variant, which writes into its last tensor.
  bool writes_out = false;
  bool grad_enabled = false;
  /// The defined tensors among the arguments, lists included.
  std::vector<at::Tensor> inputs;
  BadCounts scalars;
};

/// An autograd node that has just run.
struct NodeRun {
  torch::autograd::Node& node;
  std::span<const at::Tensor> inputs;
  std::span<const at::Tensor> outputs;
  /// The node that started this backward pass, as activation checkpointing does; else null.
  torch::autograd::Node* enclosing;
};

/// Only `node_ran` may throw, and only it may be called on another thread.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void before(const Call& call) = 0;
  /// `outputs` may hold undefined tensors, and is empty if the operator threw.
  virtual void after(const Call& call, std::span<const at::Tensor> outputs) = 0;
  virtual void scope_entered(std::uint64_t id, const torch::nn::Module* module,
                             std::string_view label) = 0;
  virtual void scope_left(std::uint64_t id) = 0;
  virtual bool follows_backward() const { return false; }
  virtual void node_ran(const NodeRun& /*run*/) {}
};

/// Reports this thread's operators and backward passes to an observer while it lives. Taps may end
/// in any order. A node carries a hook only while it runs.
class Tap {
 public:
  explicit Tap(std::shared_ptr<Observer> observer);
  Tap(const Tap&) = delete;
  Tap& operator=(const Tap&) = delete;
  ~Tap();

 private:
  std::shared_ptr<Observer> observer_;
};

/// Hides the probes' own operators from taps, autograd and autocast. Observers are called in one.
class Unobserved {
 public:
  Unobserved();
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved();

 private:
  bool was_hidden_;
  c10::AutoGradMode no_grad_{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

}  // namespace spikeguard::probes
