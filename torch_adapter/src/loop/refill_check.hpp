#pragma once

#include <optional>
#include <utility>

#include <ATen/core/Tensor.h>

#include "spikeguard/errors.hpp"

namespace spikeguard {

/// A CUDA graph fills the same memory at each replay, and never sets a parameter's gradient. If the
/// guard drops that, every later step would move nothing.
class RefillCheck {
 public:
  void note_loss(const at::Tensor& loss) {
    has_loss_ = true;
    loss_.reset();
    if (loss.is_cuda() && loss.has_storage() && !loss.is_inference()) {
      loss_.emplace(loss.storage().getWeakStorageImpl(), loss._version());
    }
  }

  /// Each of these two takes any one of the gradients, which is undefined if there is none.
  void before_dropping(const at::Tensor& gradient) {
    if (!gradient.defined() || gradient.is_inference()) return;
    dropped_.emplace(gradient.getIntrusivePtr());
    version_ = gradient._version();
    loss_then_ = loss_;
  }

  void before_verdict(const at::Tensor& gradient) {
    if (!std::exchange(has_loss_, false) || !dropped_ || gradient.defined()) return;
    const auto old = dropped_->lock();
    // Unlike an operator, a replay leaves the version of what it writes alone.
    const bool is_replayed = loss_ && loss_ == loss_then_;
    if (!is_replayed && !(old && old->version_counter().current_version() != version_)) return;
    throw InputError(
        "the pass has left no gradients, and seems to fill the tensors of an earlier one, as a "
        "CUDA graph does; set gradients_in_place, so that the guard keeps them");
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  std::optional<Weak> dropped_;
  std::int64_t version_ = 0;
  // The memory and version of this batch's loss, and of the one whose gradient was dropped.
  using Mark = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::int64_t>;
  std::optional<Mark> loss_;
  std::optional<Mark> loss_then_;
  bool has_loss_ = false;
};

}  // namespace spikeguard
