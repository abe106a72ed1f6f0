#include "training.hpp"

#include <atomic>
#include <csignal>
#include <optional>

#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include "objective.hpp"
#include "progress.hpp"
#include "samples.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace example {
namespace {

constexpr int evidence_to_keep = 3;

// The model, with all that trains it.
struct Learner {
  Learner(const Settings& settings, at::Device device)
      : model(seeded_model(settings, device)),
        optimizer(model->parameters(),
                  torch::optim::AdamWOptions(settings.lr).betas({0.9, 0.95}).weight_decay(0.1)),
        objective(model) {}

  static ByteTransformer seeded_model(const Settings& settings, at::Device device) {
    torch::set_num_threads(settings.threads);
    torch::manual_seed(settings.seed);
    ByteTransformer model(
        ModelSize{.width = settings.width, .layers = settings.layers, .context = settings.context});
    model->to(device);
    return model;
  }

  ByteTransformer model;
  torch::optim::AdamW optimizer;
  Objective objective;
};

// FNV-1a over the parameters' bytes.
std::uint64_t hash_weights(const torch::nn::Module& model) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const torch::Tensor& parameter : model.parameters()) {
    const torch::Tensor values = parameter.detach().cpu().contiguous();
    for (const std::uint8_t byte :
         std::span(static_cast<const std::uint8_t*>(values.const_data_ptr()), values.nbytes())) {
      hash = (hash ^ byte) * 0x100000001B3;
    }
  }
  return hash;
}

spikeguard::TrainerOptions trainer_options(const Settings& settings, const Text& text) {
  spikeguard::TrainerOptions options{
      .num_train_steps = settings.steps,
      .val_check_interval = settings.val_every,
      .num_val_steps = settings.val_steps * settings.accumulation,
      .accumulation = settings.accumulation,
      .bf16 = settings.bf16,
      .guard = guard_options(settings),
      .torch = {.checkpoint_every = settings.checkpoint_every,
                .keep_checkpoints = settings.keep_checkpoints,
                .snapshot_every = settings.snapshot_every,
                .snapshot_memory = settings.snapshot_memory},
      .log = {.tensorboard = !settings.no_tensorboard,
              .per_rank = settings.log_ranks,
              .monitors = {.every = settings.monitor_every,
                           .warn_above = settings.warn_activation}},
      .debug = {.detect_anomaly = settings.detect_anomaly,
                .diagnose = !settings.no_diagnosis,
                .keep_evidence = settings.save_evidence ? evidence_to_keep : 0},
      .select = Samples::select};
  options.guard.data_order = {
      .seed = settings.seed, .global_batch_size = settings.batch_size, .data_size = text.size()};
  return options;
}

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): a handler has no argument
std::atomic<bool> holds_stop_signal = false;

}  // namespace

void hold_stop_signal() {
  std::signal(SIGUSR1, [](int /*signal*/) { holds_stop_signal = true; });
}

void run_training(const Settings& settings, spikeguard::Communicator& communicator,
                  int local_rank) {
  std::optional<Text> text;
  std::vector<Drill> drills;
  spikeguard::TrainerOptions options;
  std::optional<Learner> learner;
  spikeguard::detail::on_every_rank(communicator, [&] {
    for (const std::string& each : settings.inject) {
      drills.push_back(parse_drill(each, communicator.size()));
    }
    options = trainer_options(settings, text.emplace(settings.data, 2 * (settings.context + 1)));
    learner.emplace(settings, spikeguard::device_for(local_rank));
  });
  Samples training(text.value(), Samples::Part::training, settings, drills, communicator);
  Samples validation(text.value(), Samples::Part::validation, settings, {}, communicator);
  Learner& own = learner.value();
  options.schedule = [&](std::int64_t step, std::int64_t total) {
    return own.objective.schedule(step, total);
  };
  if (communicator.rank() == 0) {
    options.on_step = [&](const spikeguard::StepReport& report) {
      print_step(settings, report.step, report.verdict, report.learning_rate, report.val_loss);
    };
  }

  // At the first batch the folder is this run's, and an earlier summary is no longer true.
  bool summary_is_stale = communicator.rank() == 0;
  const auto loss = [&](const spikeguard::MicroBatch& batch) {
    if (own.model->is_training() && std::exchange(summary_is_stale, false))
      remove_summary(settings);
    // The trainer's own handler is in place by now.
    if (holds_stop_signal.exchange(false)) std::raise(SIGUSR1);
    return own.objective.loss(batch);
  };

  const spikeguard::TrainingSummary summary = spikeguard::train(
      own.model, own.optimizer, communicator, loss, training, &validation, options);
  spikeguard::detail::on_rank_zero(communicator, [&] {
    sum_up({.folder = summary.directory,
            .position = summary.position,
            .stop = summary.stop,
            .rollbacks = summary.rollbacks,
            .val_loss = summary.val_loss,
            .largest_activation = summary.largest_activation,
            .ranks = communicator.size(),
            .weights_hash = hash_weights(*own.model),
            .recovery = summary.recovery});
    return std::string();
  });
}

void run_reproduction(const Settings& settings) {
  Learner learner(settings, spikeguard::device_for(0));
  const auto loss = [&](const spikeguard::MicroBatch& batch) {
    return learner.objective.loss(batch);
  };
  const spikeguard::Reproduction result = spikeguard::reproduce(
      learner.model, learner.optimizer, loss, settings.out, settings.reproduce.value());
  print_reproduction(result.recorded, result.rank, result.losses, result.finding);
}

}  // namespace example
