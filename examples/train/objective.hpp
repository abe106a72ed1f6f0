#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <set>
#include <utility>

#include "drills.hpp"
#include "model.hpp"
#include "spikeguard/trainer.hpp"

namespace example {

/// The loss and the learning-rate schedule, with the faults that a micro-batch asks for.
class Objective {
 public:
  explicit Objective(ByteTransformer model) : model_(std::move(model)) {}

  spikeguard::Loss loss(const spikeguard::MicroBatch& batch) {
    const auto drill = batch[2].cpu();
    const auto faults = static_cast<std::uint64_t>(drill[0].item<std::int64_t>());
    if (torch::GradMode::is_enabled()) update_is_bad_ = (faults & bad_update) != 0;
    // With more ranks than samples, some have none.
    if (batch[0].size(0) == 0) return {torch::Tensor(), 0};

    auto logits = model_->forward(batch[0]);
    if (faults != 0) {
      const spikeguard::NamedScope scope("drill");
      const bool strikes =
          (faults & transient) != 0 && struck_.insert(drill[1].item<std::int64_t>()).second;
      if (strikes || (faults & nan_loss) != 0) logits = logits + (-1 - logits.abs()).log();
      // It adds 0, but the slope of the square root is infinite there.
      if ((faults & nan_grad) != 0) logits = logits + (logits * 0).sqrt();
    }
    return next_byte_loss(logits, batch[1]);
  }

  /// A linear warmup, then a cosine down to a tenth.
  double schedule(std::int64_t step, std::int64_t total) const {
    constexpr double warmup_steps = 10;
    constexpr double bad_factor = 1000;
    const double progress = static_cast<double>(step) / static_cast<double>(total);
    const double factor = std::min(1.0, static_cast<double>(step + 1) / warmup_steps) *
                          (0.55 + (0.45 * std::cos(std::numbers::pi * progress)));
    return update_is_bad_ ? bad_factor : factor;
  }

 private:
  ByteTransformer model_;
  // The micro-batches whose transient fault is spent.
  std::set<std::int64_t> struck_;
  bool update_is_bad_ = false;
};

}  // namespace example
