#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "spikeguard/anomaly.hpp"
#include "spikeguard/monitors.hpp"
#include "spikeguard/torch_guard.hpp"

namespace spikeguard {

/// What one rank feeds to one forward pass.
using MicroBatch = std::vector<at::Tensor>;

/// One rank's data: a stream of unknown length, which may be endless.
class DataSource {
 public:
  DataSource() = default;
  DataSource(const DataSource&) = delete;
  DataSource& operator=(const DataSource&) = delete;
  virtual ~DataSource() = default;

  /// Goes to the beginning of an epoch.
  virtual void start(std::int64_t epoch) = 0;
  /// Empty at the end of the epoch.
  virtual std::optional<MicroBatch> next() = 0;

  /// What `seek` needs beside the position, such as a file offset. Asked between batches.
  virtual std::string tell() const { return {}; }
  /// Called after `start`: goes to just before a batch, or returns false to be read up to there.
  /// `told` is what `tell` said there; empty if that was on another rank count.
  virtual bool seek(const Position& /*position*/, std::string_view /*told*/) { return false; }
  /// Of the samples in the last micro-batch, by which `recover` records a broken one.
  virtual std::vector<std::int64_t> indices() const { return {}; }
};

/// A LibTorch data loader, or any range, as a source. Its items are micro-batches, tensors, or
/// examples with `data` and `target`. The loader must outlive it.
template <class Loader>
class LoaderSource final : public DataSource {
 public:
  explicit LoaderSource(Loader& loader) : pass_(loader) {}

  void start(std::int64_t /*epoch*/) override {
    pass_.restart();
    // Beginning here lets the loader shuffle with the epoch's random numbers.
    has_next_ = pass_.advance();
    taken_ = false;
  }

  std::optional<MicroBatch> next() override {
    if (std::exchange(taken_, true)) has_next_ = pass_.advance();
    if (!has_next_) return std::nullopt;
    auto item = pass_.item();
    indices_ = detail::indices_in(item);
    if constexpr (requires { item.target; }) {
      return MicroBatch{item.data, item.target};
    } else {
      return MicroBatch{std::move(item)};
    }
  }

  std::vector<std::int64_t> indices() const override { return indices_; }

 private:
  detail::LoaderPass<Loader&> pass_;
  std::vector<std::int64_t> indices_;
  bool has_next_ = false;
  bool taken_ = false;
};

/// What a forward pass gives.
struct Loss {
  Loss(at::Tensor mean, std::optional<double> count = {}) : value(std::move(mean)), weight(count) {}

  /// The mean loss, or one loss for each sample.
  at::Tensor value;
  /// What the value is a mean over. Unset: the rows of the micro-batch's first tensor. With 0, the
  /// value is not looked at and there is no backward pass.
  std::optional<double> weight;
  /// Further values, each named in the guard's option `signals`.
  std::map<std::string, at::Tensor> signals;
  /// The loss changes on purpose with this batch; see `TorchGuard::announce_change`.
  bool announces_change = false;
};

/// Gets a micro-batch that is on the model's device. It may be called again for the same one, and
/// under `recover` for part of it or for an earlier one.
using LossFunction = std::function<Loss(const MicroBatch&)>;

struct LogOptions {
  /// Beside metrics.csv, write event files to the folder `tensorboard`.
  bool tensorboard = true;
  /// Log each rank's own values too, so that `spikeguard replay` can repeat the verdicts.
  bool per_rank = false;
  MonitorOptions monitors;
};

struct DebugOptions {
  /// Probe every batch, and raise at the first NaN or infinity. Nothing is excluded.
  bool detect_anomaly = false;
  /// With `detect_anomaly`, called where it is found: the place for a breakpoint.
  std::function<void(const Finding&)> on_finding;
  /// Run a batch with a NaN or infinity once more, to find where it began.
  bool diagnose = true;
  /// Keep this many of the latest refused batches, with the weights that they met, for `reproduce`.
  int keep_evidence = 0;
};

/// What `on_step` is told after each applied update.
struct StepReport {
  /// Counted from 1.
  std::int64_t step = 0;
  Verdict verdict;
  double learning_rate = 0;
  std::optional<double> val_loss;
};

/// All ranks must be given the same numbers and switches.
struct TrainerOptions {
  std::int64_t num_train_steps = 0;
  /// Steps between validations; 0 for one at the end only.
  std::int64_t val_check_interval = 0;
  /// The most micro-batches that each rank validates on. Unset: all.
  std::optional<std::int64_t> num_val_steps;
  /// Micro-batches per rank and batch.
  int accumulation = 1;
  /// The factor on the optimizers' learning rates for a step, counted from 0, out of `total`.
  std::function<double(std::int64_t step, std::int64_t total)> schedule;
  /// Run the forward pass under autocast to bfloat16.
  bool bf16 = false;
  /// Let SIGTERM and SIGUSR1 end the run with a checkpoint.
  bool stop_on_signal = true;

  /// Its `data_order.seed`, or 0, also seeds each batch's random numbers.
  GuardOptions guard;
  TorchOptions torch;
  LogOptions log;
  DebugOptions debug;
  /// Called on every rank.
  std::function<void(const StepReport&)> on_step;
  /// Under `recover`, gives a micro-batch of just these samples. Unset: they are rows.
  std::function<MicroBatch(const MicroBatch&, std::span<const std::int64_t>)> select = {};
};

struct TrainingSummary {
  Position position;
  /// `none` if all steps were done, else `requested` or `uneven_data`.
  Stop stop = Stop::none;
  std::string reason;
  int rollbacks = 0;
  /// After the last step, if it was reached and there is validation data.
  std::optional<double> val_loss;
  /// The largest that the monitors saw on any rank.
  std::optional<ActivationPeak> largest_activation;
  /// On rank 0, where the run's folder is at the end. It may have been renamed meanwhile.
  std::filesystem::path directory = {};
  /// Set under `recover`.
  std::optional<RecoverySummary> recovery = {};
};

/// Collective. Trains until `num_train_steps` updates are applied, going on from the run folder's
/// newest usable checkpoint, and saves one at the end. `validation` may be null; it is started
/// anew for each validation.
///
/// Throws on every rank: InputError for bad options or files, TrainingSpikeException where the
/// guard gives up, and RankFailure if a rank fails, after a checkpoint where the state is good.
TrainingSummary train(ModuleRef model, Optimizers optimizers, Communicator& communicator,
                      const LossFunction& loss, DataSource& training, DataSource* validation,
                      const TrainerOptions& options);

/// A refused batch, run again from its evidence.
struct Reproduction {
  int rank = 0;
  /// The event as it was reported.
  std::string recorded;
  /// Of each micro-batch.
  std::vector<double> losses;
  std::optional<Finding> finding;
};

/// Runs the batch of the worst rank again on this process, with its weights, buffers and random
/// numbers. It changes the model, and no file. Throws InputError if there is no such evidence.
Reproduction reproduce(ModuleRef model, const Optimizers& optimizers, const LossFunction& loss,
                       const std::filesystem::path& directory, std::int64_t batch);

/// The visible GPU for this place on a host, made the current one; the CPU where there is none.
at::Device device_for(int local_rank);

}  // namespace spikeguard
