#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "loop/random_state.hpp"
#include "loop/torch_gradients.hpp"
#include "recovery/checkpoints.hpp"
#include "spikeguard/anomaly.hpp"
#include "spikeguard/torch_guard.hpp"

namespace spikeguard {

/// Carries out the engine's verdicts on a model and its optimizers. TorchGuard is its public face
/// and documents the calls; the trainer uses it directly.
class GuardedModel {
 public:
  /// One forward and backward pass. It is given the probe that watches a second attempt, or null.
  using Pass = std::function<void(DetectAnomaly*)>;

  GuardedModel(ModuleRef given_model, Optimizers given_optimizers, Communicator& given_communicator,
               GuardOptions guard_options, TorchOptions given_options);
  GuardedModel(const GuardedModel&) = delete;
  GuardedModel& operator=(const GuardedModel&) = delete;
  ~GuardedModel() { engine.leave(); }

  /// Collective. Takes over the newest checkpoint, or else rank 0's weights.
  void start();

  bool begin_batch();
  void observe(std::string_view signal, const at::Tensor& value, double weight);
  Verdict check(std::optional<LossScale> loss_scale = {});
  /// Runs the pass and checks it; with `may_retry`, twice after a non-finite value.
  Verdict run_and_check(const Pass& pass, bool may_retry = true);
  void apply(const Verdict& verdict);
  /// Undoes the forward and backward pass of the present batch.
  void discard_batch();

  bool save_checkpoint();

  /// Runs work that has no collective. If it throws, all ranks throw RankFailure.
  void or_fail_together(const std::function<void()>& work);

  torch::nn::Module& model;
  const Optimizers optimizers;
  Communicator& communicator;
  const TorchOptions options;
  Guard engine;
  Checkpoints checkpoints;
  Generators generators;

  /// Called on every rank for a batch that was refused, while the weights are still those it met.
  std::function<void(const Verdict&)> on_refusal;
  /// Whether a batch has begun and has no verdict yet.
  bool batch_open = false;
  bool stop_requested = false;
  /// How many checkpoints were loaded, and on how many ranks the last one was saved.
  std::int64_t loads = 0;
  int loaded_rank_count = 0;
  /// The generators before the present epoch's loader was begun.
  RandomState epoch_random;
  /// The generators in the last checkpoint, until the next batch is drawn.
  std::optional<RandomState> loaded_random;

 private:
  struct Observation {
    std::string signal;
    double weight;
  };

  Verdict judge(Attempt attempt, double loss_scale);
  void hand_over_observations(double loss_scale);
  void remember_buffers();
  void undo_pass();
  void refuse(const Verdict& verdict);
  void load(const Restored& restored);
  bool is_sharded() const;

  TorchGradients gradients_;
  std::vector<Observation> observations_;
  std::vector<at::Tensor> observed_values_;
  // Each buffer with its value, and the generators, when the batch had just been drawn.
  std::vector<std::pair<at::Tensor, at::Tensor>> drawn_buffers_;
  RandomState drawn_random_;
  // Without `begin_batch`, the buffers are remembered after each step instead.
  bool begins_batches_ = false;
};

/// An exception's text, without the stack trace that LibTorch adds.
std::string message_of(const std::exception& error);

}  // namespace spikeguard
