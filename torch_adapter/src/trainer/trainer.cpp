#include "spikeguard/trainer.hpp"

#include <algorithm>
#include <chrono>

#include <torch/optim/optimizer.h>

#include "guard/report.hpp"
#include "spikeguard/stop_on_signal.hpp"
#include "trainer/data_cursor.hpp"
#include "trainer/evidence.hpp"
#include "trainer/job_monitors.hpp"
#include "trainer/journal.hpp"
#include "trainer/trainer_options.hpp"
#include "trainer/validation.hpp"

namespace spikeguard {
namespace {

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

  void next_batch();
  void end_epoch();
  void pass(DetectAnomaly* probe);
  void train_on_batch();
  double step_optimizers(const Verdict& verdict);
  void validate(LogRow* row);
  void write(const LogRow& row);
  void finish();
  [[noreturn]] void end_after_failure(const RankFailure& failure);

  const TrainerOptions& options_;
  DataSource* validation_;
  DataCursor cursor_;
  JobMonitors monitors_;
  GuardedModel model_;
  Forward forward_;
  std::optional<Journal> journal_;
  // Each parameter group's rate as it was given, before a checkpoint or the schedule changed it.
  std::vector<double> base_rates_;

  std::vector<MicroBatch> batch_;
  double batch_weight_ = 0;
  // Whether a checkpoint taken now would be a true one.
  bool state_is_good_ = true;
  bool found_anomaly_ = false;
  TrainingSummary summary_;
};

TrainingRun::TrainingRun(ModuleRef model, Optimizers optimizers, Communicator& communicator,
                         const LossFunction& loss, DataSource& training, DataSource* validation,
                         const TrainerOptions& options)
    : options_(options),
      validation_(validation),
      cursor_(training, options.accumulation),
      monitors_(*model.module, options.log.monitors),
      model_(model, std::move(optimizers), communicator, options.guard, with_own_state()),
      forward_(loss, named_parameters(model_.model, model_.optimizers), options.bf16) {
  for (const torch::optim::Optimizer* optimizer : model_.optimizers.list) {
    for (const auto& group : optimizer->param_groups()) {
      base_rates_.push_back(group.options().get_lr());
    }
  }
  if (options.debug.keep_evidence > 0) {
    model_.on_refusal = [this](const Verdict& verdict) {
      if (!verdict.events.empty()) save_evidence(model_, incident_of(verdict), batch_, options_);
    };
  }
  model_.start();
  journal_.emplace(model_, options.log);
}

TorchOptions TrainingRun::with_own_state() {
  TorchOptions torch = options_.torch;
  torch.extra_state["trainer.source"] = {
      .save =
          [this] {
            // A resume keeps the rows before its checkpoint, so they must be on disk first.
            if (journal_) journal_->sync();
            return cursor_.told;
          },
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
    while (!is_done() && summary_.stop == Stop::none) next_batch();
    finish();
  } catch (const RankFailure& failure) {
    end_after_failure(failure);
  }
  summary_.position = position();
  summary_.rollbacks = model_.engine.rollbacks();
  summary_.largest_activation = monitors_.largest();
  return summary_;
}

void TrainingRun::next_batch() {
  model_.or_fail_together([&] { cursor_.follow(model_); });
  if (model_.checkpoints.due()) model_.save_checkpoint();
  model_.or_fail_together([&] { batch_ = cursor_.draw(model_); });
  if (batch_.empty()) {
    end_epoch();
  } else if (model_.engine.is_excluded(position().batch)) {
    const Verdict verdict = model_.engine.pass_over();
    summary_.stop = verdict.stop;
    summary_.reason = verdict.reason;
    if (verdict.excluded) write(journal_->row_for(verdict, 0));
  } else {
    train_on_batch();
  }
}

void TrainingRun::end_epoch() {
  const bool was_empty = position().batch_in_epoch == 0;
  const Verdict verdict = model_.engine.end_of_data();
  if (verdict.stop == Stop::uneven_data) {
    summary_.stop = verdict.stop;
    summary_.reason = verdict.reason;
  } else if (was_empty) {
    throw InputError(c10::str("the training data has no batch in epoch ", position().epoch - 1));
  }
}

void TrainingRun::pass(DetectAnomaly* probe) {
  std::optional<DetectAnomaly> detector;
  if (options_.debug.detect_anomaly) {
    probe =
        &detector.emplace(model_.model, AnomalyOptions{.on_finding = options_.debug.on_finding});
  }
  batch_weight_ = 0;
  try {
    for (const MicroBatch& micro_batch : batch_) {
      const Loss loss = forward_(micro_batch, probe);
      backward(loss, batch_.size());
      const double weight = loss.weight.value_or(0);
      batch_weight_ += weight;
      model_.observe("loss", loss.value, weight);
      for (const auto& [name, value] : loss.signals) model_.observe(name, value, weight);
    }
  } catch (const AnomalyError&) {
    found_anomaly_ = true;
    throw;
  }
}

void TrainingRun::train_on_batch() {
  const auto began = std::chrono::steady_clock::now();
  seed_for(model_, SeedUse::pass, position().batch);
  model_.begin_batch();
  Verdict verdict;
  try {
    verdict = model_.run_and_check(
        [&](DetectAnomaly* probe) { monitors_.watch(model_, [&] { pass(probe); }); },
        options_.debug.diagnose && !options_.debug.detect_anomaly);
  } catch (const TrainingSpikeException& raised) {
    write(journal_->row_for(raised.verdict(), batch_weight_));
    model_.engine.meet();
    throw;
  }
  summary_.stop = verdict.stop;
  if (verdict.stop != Stop::none) summary_.reason = verdict.reason;
  if (verdict.stop == Stop::uneven_data) return;
  if (verdict.rollback) {
    monitors_.forget();
    state_is_good_ = false;
    model_.or_fail_together([&] { journal_->rewind(position().batch); });
    state_is_good_ = true;
    return;
  }

  // From here until its row is written, the batch is neither undone nor complete.
  state_is_good_ = false;
  StepReport step{.step = position().step, .verdict = verdict};
  model_.or_fail_together([&] { step.learning_rate = step_optimizers(verdict); });
  LogRow row = journal_->row_for(verdict, batch_weight_);
  monitors_.finish(model_, row);
  if (verdict.applied) row.values.emplace_back("lr", step.learning_rate);
  row.values.emplace_back(
      "step_time", std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  const std::int64_t interval = options_.val_check_interval;
  if (verdict.applied && (is_done() || (interval > 0 && step.step % interval == 0))) {
    validate(&row);
    step.val_loss = summary_.val_loss;
  }
  write(row);
  if (verdict.applied && options_.on_step) model_.or_fail_together([&] { options_.on_step(step); });
}

// Returns the learning rate that the first parameter group stepped with.
double TrainingRun::step_optimizers(const Verdict& verdict) {
  if (!verdict.applied) return 0;
  const double factor =
      options_.schedule ? options_.schedule(position().step - 1, options_.num_train_steps) : 1;
  std::vector<double> rates;
  for (torch::optim::Optimizer* optimizer : model_.optimizers.list) {
    for (auto& group : optimizer->param_groups()) {
      if (options_.torch.schedulers.empty()) {
        group.options().set_lr(base_rates_.at(rates.size()) * factor);
      }
      rates.push_back(group.options().get_lr());
    }
  }
  model_.apply(verdict);
  return rates.empty() ? 0 : rates.front() * verdict.lr_scale;
}

void TrainingRun::validate(LogRow* row) {
  if (validation_ == nullptr) return;
  std::map<std::string, double> means;
  try {
    means = run_validation(model_, forward_, *validation_, options_.num_val_steps);
  } catch (const RankFailure&) {
    if (row != nullptr) write(*row);
    throw;
  }
  if (row != nullptr) row->values.insert(row->values.end(), means.begin(), means.end());
  if (const auto loss = means.find("val_loss"); loss != means.end()) {
    summary_.val_loss = loss->second;
  }
}

// Completes a batch.
void TrainingRun::write(const LogRow& row) {
  state_is_good_ = false;
  model_.or_fail_together([&] {
    journal_->write(row);
    cursor_.note_place();
  });
  state_is_good_ = true;
}

void TrainingRun::finish() {
  if (!is_done()) {
    summary_.val_loss.reset();
  } else {
    summary_.stop = Stop::none;
    summary_.reason.clear();
    // The run was finished already when it was resumed.
    if (!summary_.val_loss) validate(nullptr);
  }
  const bool is_saved = options_.guard.directory.empty() || model_.save_checkpoint();
  if (!is_saved && options_.guard.enabled) {
    throw TrainingSpikeException(
        {.batch = position().batch - 1,
         .action = Action::raise,
         .reason = "the last update made the weights non-finite, so they were not saved"});
  }
  model_.engine.meet();
}

void TrainingRun::end_after_failure(const RankFailure& failure) {
  constexpr std::string_view spoilt = "spoilt";
  constexpr std::string_view anomaly = "anomaly";
  std::optional<int> finder;
  try {
    model_.discard_batch();
    model_.engine.meet();
    const auto states =
        model_.communicator.all_gather(!state_is_good_ ? spoilt : (found_anomaly_ ? anomaly : ""));
    if (const auto found = std::ranges::find(states, anomaly); found != states.end()) {
      finder = static_cast<int>(found - states.begin());
    }
    if (finder && options_.debug.keep_evidence > 0) {
      save_evidence(model_, {position().batch, *finder, failure.what()}, batch_, options_);
    }
    if (std::ranges::count(states, spoilt) == 0 && !options_.guard.directory.empty() &&
        model_.save_checkpoint()) {
      report(model_.communicator, options_.guard,
             c10::str("saved a checkpoint at step ", position().step));
    }
  } catch (const Error& error) {
    report(model_.communicator, options_.guard, c10::str("no checkpoint: ", error.what()));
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
