#pragma once

#include <any>
#include <functional>
#include <vector>

#include "loop/guarded_model.hpp"
#include "spikeguard/trainer.hpp"

namespace spikeguard {

/// Throws InputError unless these are one loss, or one for each of `count` samples. With a count of
/// 0, any number will do.
void require_losses(const at::Tensor& losses, std::int64_t count);
at::Tensor mean_loss(const at::Tensor& losses);

/// One batch with its loss function, for the engine to run.
class TorchBatch final : public detail::BatchRunner {
 public:
  /// The probe may be null. A result without a weight is observed with its part's factor.
  using ForwardPass = std::function<Loss(const std::any& item, DetectAnomaly* probe)>;
  using TrainingPass = std::function<void(DetectAnomaly* probe)>;

  TorchBatch(GuardedModel& model, std::vector<detail::MicroBatchInHand> items,
             detail::BatchKind kind, ForwardPass forward)
      : model_(model),
        items_(std::move(items)),
        kind_(std::move(kind)),
        forward_(std::move(forward)) {}

  /// If set, it is given each pass with gradients to run.
  std::function<void(const TrainingPass&, DetectAnomaly*)> around_training;

 private:
  std::size_t micro_batches() override { return items_.size(); }
  std::int64_t size(std::size_t micro_batch) override {
    return kind_.count(items_.at(micro_batch).item);
  }
  bool user_selects() override { return kind_.user_selects; }
  std::vector<std::int64_t> indices(std::size_t micro_batch) override {
    return items_.at(micro_batch).indices;
  }
  void keep(detail::Held as, std::size_t micro_batch) override;
  std::string train(std::span<const detail::Part> parts, bool probed) override;
  std::vector<detail::Losses> trained_losses() override;
  std::optional<detail::Losses> evaluate(const detail::Part& part) override;

  Loss run_forward(const detail::Part& part, DetectAnomaly* probe);
  Loss run_without_gradients(const detail::Part& part);
  void train_on(const detail::Part& part, DetectAnomaly* probe);

  GuardedModel& model_;
  std::vector<detail::MicroBatchInHand> items_;
  detail::BatchKind kind_;
  ForwardPass forward_;
  std::vector<at::Tensor> losses_;
};

}  // namespace spikeguard
