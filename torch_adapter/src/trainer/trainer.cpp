#include "spikeguard/trainer.hpp"

#include <algorithm>

#include <torch/optim/optimizer.h>

#include "spikeguard/stop_on_signal.hpp"
#include "trainer/evidence.hpp"
#include "trainer/forward.hpp"
#include "trainer/job_monitors.hpp"

namespace spikeguard {
namespace {

// Collective. Throws InputError on every rank for an option that is bad, or differs among them.
void require_usable(Communicator& communicator, const TrainerOptions& options,
                    bool has_validation) {
  struct Number {
    const char* name;
    std::int64_t value;
    std::int64_t least = 0;
  };
  const std::initializer_list<Number> numbers{
      {"num_train_steps", options.num_train_steps, 1},
      {"val_check_interval", options.val_check_interval},
      {"num_val_steps", options.num_val_steps.value_or(1), 1},
      {"accumulation", options.accumulation, 1},
      {"validation", has_validation ? 1 : 0},
      {"bf16", options.bf16 ? 1 : 0},
      {"guard.directory", options.guard.directory.empty() ? 0 : 1},
      {"log.per_rank", options.log.per_rank ? 1 : 0},
      {"log.monitors.every", options.log.monitors.every},
      {"debug.detect_anomaly", options.debug.detect_anomaly ? 1 : 0},
      {"debug.diagnose", options.debug.diagnose ? 1 : 0},
      {"debug.keep_evidence", options.debug.keep_evidence}};
  std::string json;
  for (const Number& number : numbers) {
    json += c10::str(json.empty() ? "{\"" : ",\"", number.name, "\":", number.value);
  }
  detail::require_same_options(communicator, json + "}");
  for (const Number& number : numbers) {
    if (number.value >= number.least) continue;
    throw InputError(
        c10::str(number.name, " is ", number.value, ", but must be at least ", number.least));
  }
  if (options.debug.keep_evidence > 0 && options.guard.directory.empty()) {
    throw InputError("debug.keep_evidence needs the option guard.directory");
  }
  detail::on_every_rank(communicator, [&] {
    if (detail::asks_for_rollback(options.guard) && options.torch.checkpoint_every == 0 &&
        options.torch.snapshot_every == 0 && !options.guard.recover) {
      throw InputError(
          "the action rollback needs checkpoints, but checkpoint_every is 0, and so is "
          "snapshot_every");
    }
  });
  if (options.schedule && !options.torch.schedulers.empty()) {
    throw InputError("schedule and torch.schedulers would both set the learning rate; give one");
  }
}

// Keeps a source at the guard's position, through epochs, resumes and rollbacks.
class SourceCursor final : public detail::Cursor {
 public:
  SourceCursor(GuardedModel& model, DataSource& source, int accumulation)
      : model_(model), source_(source), accumulation_(accumulation) {}

  void follow() override {
    const Position& position = model_.engine.position();
    const bool was_loaded = loads_ != model_.loads;
    if (!was_loaded && epoch_ == position.epoch) return;
    seed_for(model_, SeedUse::epoch, position.epoch);
    source_.start(position.epoch);
    const bool is_mine = was_loaded && model_.loaded_rank_count == model_.communicator.size();
    if (position.batch_in_epoch > 0 && !source_.seek(position, is_mine ? told : "")) {
      for (std::int64_t behind = position.batch_in_epoch; behind > 0; --behind) {
        if (draw_at(position.batch - behind) == Drawn::nothing) throw data_ends_early(position);
      }
    }
    epoch_ = position.epoch;
    loads_ = model_.loads;
    complete_batch();
  }
  Drawn draw() override { return draw_at(model_.engine.position().batch); }
  void left_out() override { complete_batch(); }

  // The last thing that is done for each batch.
  void complete_batch() {
    told = source_.tell();
    complete_until_ = model_.engine.position().batch;
  }
  // Whether a checkpoint taken now would be a true one.
  bool is_between_batches() const { return complete_until_ == model_.engine.position().batch; }

  std::vector<MicroBatch> batch;
  std::vector<std::vector<std::int64_t>> indices;
  // What the source told before the next batch, for a checkpoint.
  std::string told;

 private:
  Drawn draw_at(std::int64_t index) {
    seed_for(model_, SeedUse::draw, index);
    batch.clear();
    indices.clear();
    while (std::ssize(batch) < accumulation_) {
      auto next = source_.next();
      if (!next) break;
      batch.push_back(std::move(*next));
      indices.push_back(source_.indices());
    }
    return batch.empty() ? Drawn::nothing : Drawn::batch;
  }

  GuardedModel& model_;
  DataSource& source_;
  int accumulation_;
  std::optional<std::int64_t> epoch_;
  std::int64_t loads_ = 0;
  std::optional<std::int64_t> complete_until_;
};

// One call of `train`.
class TrainingRun {
 public:
  TrainingRun(ModuleRef model, Optimizers optimizers, Communicator& communicator,
              const LossFunction& loss, DataSource& training, DataSource* validation,
              const TrainerOptions& options);

  TrainingSummary run();

 private:
  TorchOptions with_own_state();
  const Position& position() const { return model_.engine.position(); }
  bool is_done() const { return position().step >= options_.num_train_steps; }

  bool goes_on() const { return !is_done() && summary_.stop == Stop::none; }

  void train_epoch();
  TorchBatch batch_in_hand();
  void run_pass(const TorchBatch::TrainingPass& pass, DetectAnomaly* probe);
  void train_on_batch();
  void set_rates();
  void validate();
  void complete_batch();
  void finish();
  [[noreturn]] void end_after_failure(const RankFailure& failure);

  const TrainerOptions& options_;
  DataSource* validation_;
  JobMonitors monitors_;
  GuardedModel model_;
  detail::GuardedRun& run_;
  SourceCursor cursor_;
  Forward forward_;
  // By optimizer, each group's rate as it was given, before a checkpoint or the schedule changed
  // it.
  std::vector<std::vector<double>> base_rates_;
  bool found_anomaly_ = false;
  TrainingSummary summary_;
};

TrainingRun::TrainingRun(ModuleRef model, Optimizers optimizers, Communicator& communicator,
                         const LossFunction& loss, DataSource& training, DataSource* validation,
                         const TrainerOptions& options)
    : options_(options),
      validation_(validation),
      monitors_(*model.module, options.log.monitors),
      model_(model, std::move(optimizers), communicator, options.guard, with_own_state(),
             {.counts_steps = true,
              .tensorboard = options.log.tensorboard,
              .log_ranks = options.log.per_rank}),
      run_(model_.run),
      cursor_(model_, training, options.accumulation),
      forward_(loss, named_parameters(model_.model, model_.optimizers), options.bf16) {
  for (const torch::optim::Optimizer* optimizer : model_.optimizers.list) {
    std::vector<double>& rates = base_rates_.emplace_back();
    for (const auto& group : optimizer->param_groups()) rates.push_back(group.options().get_lr());
  }
  if (options.debug.keep_evidence > 0) {
    model_.keep_evidence = [this](const Verdict& verdict) {
      save_evidence(model_, incident_of(verdict), cursor_.batch, options_);
    };
  }
  model_.training_state.rates_are_set_anew = options.torch.schedulers.empty();
  model_.start();
  run_.open_log();
}

TorchOptions TrainingRun::with_own_state() {
  TorchOptions torch = options_.torch;
  torch.extra_state["trainer.source"] = {
      .save = [this] { return cursor_.told; },
      .load = [this](std::string_view told) { cursor_.told = told; }};
  torch.extra_state["trainer.largest_activation"] = {
      .save = [this] { return monitors_.save(); },
      .load = [this](std::string_view state) { monitors_.load(state); }};
  return torch;
}

TrainingSummary TrainingRun::run() {
  std::optional<StopOnSignal> stop_on_signal;
  if (options_.stop_on_signal) stop_on_signal.emplace(model_.engine);
  try {
    for (bool first = true; goes_on() && run_.next_epoch(first); first = false) train_epoch();
    finish();
  } catch (const RankFailure& failure) {
    end_after_failure(failure);
  }
  summary_.position = position();
  summary_.rollbacks = model_.engine.rollbacks();
  summary_.largest_activation = monitors_.largest();
  summary_.recovery = run_.recovery();
  summary_.directory = run_.folder();
  return summary_;
}

void TrainingRun::train_epoch() {
  const Position start = position();
  const Verdict& ending = run_.ending();
  run_.begin_loop();
  while (!is_done() && ending.stop == Stop::none && run_.next_batch(cursor_)) train_on_batch();
  if (ending.stop != Stop::end_of_data) {
    summary_.stop = ending.stop;
    summary_.reason = ending.reason;
  } else if (start.batch_in_epoch == 0 && start.batch == position().batch) {
    throw InputError(c10::str("the training data has no batch in epoch ", start.epoch));
  }
}

TorchBatch TrainingRun::batch_in_hand() {
  static constexpr detail::SelectRows rows;
  std::vector<detail::MicroBatchInHand> items;
  items.reserve(cursor_.batch.size());
  for (std::size_t i = 0; i < cursor_.batch.size(); ++i)
    items.push_back({cursor_.batch[i], cursor_.indices[i]});
  return {model_, std::move(items),
          options_.select ? detail::batch_kind<MicroBatch>(options_.select)
                          : detail::batch_kind<MicroBatch>(rows),
          [this](const std::any& item, DetectAnomaly* probe) {
            return forward_(std::any_cast<const MicroBatch&>(item), probe);
          }};
}

void TrainingRun::run_pass(const TorchBatch::TrainingPass& pass, DetectAnomaly* probe) {
  std::optional<DetectAnomaly> detector;
  if (options_.debug.detect_anomaly) {
    probe =
        &detector.emplace(model_.model, AnomalyOptions{.on_finding = options_.debug.on_finding});
  }
  try {
    pass(probe);
  } catch (const AnomalyError&) {
    found_anomaly_ = true;
    throw;
  }
}

void TrainingRun::train_on_batch() {
  seed_for(model_, SeedUse::pass, position().batch);
  TorchBatch batch = batch_in_hand();
  batch.around_training = [&](const auto& pass, DetectAnomaly* probe) {
    monitors_.watch(model_, [&] { run_pass(pass, probe); });
  };
  Verdict verdict = run_.judge(batch, options_.debug.diagnose && !options_.debug.detect_anomaly);
  if (verdict.rollback || verdict.stop == Stop::uneven_data) {
    monitors_.forget();
    return;
  }

  StepReport step{.step = position().step, .verdict = verdict};
  if (verdict.applied) {
    run_.or_fail_together([&] {
      set_rates();
      run_.follow_rates(verdict);
      step.verdict.lr_scale = verdict.lr_scale;
      step.learning_rate = model_.learning_rate().value_or(0) * verdict.lr_scale;
      batch.around_training = [&](const auto& pass, DetectAnomaly* probe) {
        run_pass(pass, probe);
      };
      run_.apply(verdict, batch);
    });
  }
  monitors_.finish(model_, verdict.batch);
  const std::int64_t interval = options_.val_check_interval;
  if (verdict.applied && (is_done() || (interval > 0 && step.step % interval == 0))) {
    try {
      validate();
    } catch (const RankFailure&) {
      complete_batch();
      throw;
    }
    step.val_loss = summary_.val_loss;
  }
  complete_batch();
  if (verdict.applied && options_.on_step) run_.or_fail_together([&] { options_.on_step(step); });
}

void TrainingRun::set_rates() {
  if (!options_.torch.schedulers.empty()) return;
  const double factor =
      options_.schedule ? options_.schedule(position().step - 1, options_.num_train_steps) : 1;
  for (std::size_t i = 0; i < base_rates_.size(); ++i) {
    auto& groups = model_.optimizers.list[i]->param_groups();
    // A group that is added during the run keeps the rate that it comes with.
    for (std::size_t index = 0; index < base_rates_[i].size(); ++index) {
      groups.at(index).options().set_lr(base_rates_[i][index] * factor);
    }
  }
}

void TrainingRun::validate() {
  if (validation_ == nullptr) return;
  for (const auto& [name, mean] :
       run_validation(model_, forward_, *validation_, options_.num_val_steps)) {
    run_.log(name, mean);
    if (name == "val_loss") summary_.val_loss = mean;
  }
}

void TrainingRun::complete_batch() {
  run_.end_batch();
  run_.or_fail_together([&] { cursor_.complete_batch(); });
}

void TrainingRun::finish() {
  if (!is_done()) {
    summary_.val_loss.reset();
  } else {
    summary_.stop = Stop::none;
    summary_.reason.clear();
    // The run was finished already when it was resumed.
    if (!summary_.val_loss) validate();
  }
  if (!options_.guard.directory.empty()) run_.save_checkpoint();
  run_.finish();
  model_.engine.meet();
}

void TrainingRun::end_after_failure(const RankFailure& failure) {
  constexpr std::string_view spoilt = "spoilt";
  constexpr std::string_view anomaly = "anomaly";
  run_.note_exit(failure.what());
  std::optional<int> finder;
  try {
    run_.discard_batch();
    model_.engine.meet();
    const auto states = model_.communicator.all_gather(
        !cursor_.is_between_batches() ? spoilt : (found_anomaly_ ? anomaly : ""));
    if (const auto found = std::ranges::find(states, anomaly); found != states.end()) {
      finder = static_cast<int>(found - states.begin());
    }
    if (finder && options_.debug.keep_evidence > 0) {
      save_evidence(model_, {position().batch, *finder, failure.what()}, cursor_.batch, options_);
    }
    if (std::ranges::count(states, spoilt) == 0 && !options_.guard.directory.empty() &&
        run_.save_checkpoint()) {
      run_.tell(c10::str("saved a checkpoint at step ", position().step));
    }
  } catch (const Error& error) {
    run_.tell(c10::str("no checkpoint: ", error.what()));
  }
  if (!finder) throw RankFailure(failure);
  throw TrainingSpikeException(
      {.batch = position().batch, .action = Action::raise, .reason = failure.what()});
}

}  // namespace

TrainingSummary train(ModuleRef model, Optimizers optimizers, Communicator& communicator,
                      const LossFunction& loss, DataSource& training, DataSource* validation,
                      const TrainerOptions& options) {
  require_usable(communicator, options, validation != nullptr);
  return TrainingRun(model, std::move(optimizers), communicator, loss, training, validation,
                     options)
      .run();
}

}  // namespace spikeguard
