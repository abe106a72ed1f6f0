#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "loop/model_state.hpp"
#include "loop/refill_check.hpp"
#include "spikeguard/anomaly.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "state/torch_state.hpp"

namespace spikeguard {

/// The LibTorch adapter: does to a model and its optimizers what the engine asks. TorchGuard and
/// the trainer hand their calls to its `run`.
class GuardedModel final : public detail::Adapter {
 public:
  /// Collective. Of `settings`, those that `given_options` has too are not used.
  GuardedModel(ModuleRef given_model, Optimizers given_optimizers, Communicator& given_communicator,
               GuardOptions guard_options, TorchOptions given_options,
               detail::RunSettings settings = {});
  ~GuardedModel() override { engine.leave(); }

  /// Collective. Resumes, or gives all ranks the weights of rank 0.
  void start();

  void observe(std::string_view signal, const at::Tensor& value, double weight);
  /// Collective. The verdict for a caller that steps by itself.
  Verdict check(std::optional<LossScale> loss_scale);
  /// `forward_backward` is given the probe that watches a second attempt, or null.
  detail::Pass pass_of(std::function<void(DetectAnomaly*)> forward_backward);
  /// Whether an optimizer runs the pass again within its step, as LBFGS does.
  bool needs_closure() const;
  std::optional<double> learning_rate() override;

  torch::nn::Module& model;
  const Optimizers optimizers;
  Communicator& communicator;
  const TorchOptions options;
  TorchState training_state{*this};
  detail::GuardedRun run;
  Guard& engine;
  Generators generators;

  /// Called on every rank for a batch that was refused, while the weights are still those it met.
  std::function<void(const Verdict&)> keep_evidence;
  /// How many checkpoints were loaded, and on how many ranks the last one was saved.
  std::int64_t loads = 0;
  int loaded_rank_count = 0;
  /// The generators before the present epoch's loader was begun.
  RandomState epoch_random;
  /// The generators in the last checkpoint, until the run goes on from there.
  std::optional<RandomState> loaded_random;
  /// Checksums of the present epoch's first items, by which a loader's order is known again.
  std::vector<std::vector<std::uint32_t>> first_items;
  bool items_are_numbers = false;
  /// As they were when the guard was made: by parameter, and each optimizer's count of groups.
  std::map<std::string, bool> given_requires_grad;
  std::vector<std::size_t> given_groups;
  /// What the experiments of `recover` keep from one batch to the next.
  std::map<detail::Held, std::any> kept_batches;
  bool loss_needs_autograd = false;

 private:
  void share_weights() override;
  detail::TrainingState& state() override { return training_state; }
  Gradients& gradients() override { return gradients_; }
  std::vector<detail::Observation> take_observations() override;
  bool is_on_a_device() override { return gradients_.is_on_a_device(); }
  bool has_same_gradients() override;
  bool scaler_can_back_off() override { return loss_scale_ && loss_scale_->can_back_off; }
  void clear_gradients() override;
  void drop_observations() override;
  void remember_buffers() override { copy_values(buffers_); }
  void restore_buffers() override { restore_values(buffers_); }
  void set_buffers_aside() override { copy_values(buffers_aside_); }
  void bring_buffers_back() override { restore_values(buffers_aside_); }
  void remember_generators(detail::Moment moment) override;
  void restore_generators(detail::Moment moment) override;
  bool may_have_drawn_data() override;
  void on_refusal(const Verdict& verdict) override;
  std::vector<detail::NonFiniteTensor> non_finite_tensors(detail::Scanned scanned) override;
  double highest_rate() override;
  std::vector<detail::WeightSize> weight_sizes() override;
  void swap_weights(int slot) override { training_state.swap_weights(slot); }
  void step(double lr_scale, const std::function<double()>& evaluate) override;
  void step_schedulers() override;
  std::optional<std::string> failure_text(const std::exception& error) override;

  // Each buffer with a copy of its value.
  using Copies = std::vector<std::pair<at::Tensor, at::Tensor>>;
  static void copy_values(Copies& buffers);
  static void restore_values(const Copies& buffers);
  bool is_sharded() const;
  void require_equal_weights();

  TorchGradients gradients_;
  TensorScanner state_scanner_;
  RefillCheck refills_;
  bool has_told_of_slow_path_ = false;
  // Their values are in `observed_values_` until they are fetched.
  std::vector<detail::Observation> observations_;
  std::vector<at::Tensor> observed_values_;
  std::optional<LossScale> loss_scale_;
  bool is_stepping_ = false;
  Copies buffers_;
  Copies buffers_aside_;
  std::map<detail::Moment, RandomState> random_;
};

/// The error for data that is shorter than when the run's state was saved.
InputError data_ends_early(const Position& position);

}  // namespace spikeguard
