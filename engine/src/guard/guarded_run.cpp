#include <algorithm>
#include <array>
#include <utility>

#include <fmt/format.h>

#include "guard/run_state.hpp"

namespace spikeguard::detail {

GuardedRun::GuardedRun(Communicator& communicator, Adapter& adapter, GuardOptions options,
                       const RunSettings& settings)
    : state_(std::make_unique<State>(communicator, adapter, std::move(options), settings)) {
  State& run = *state_;
  if (!run.guard.options().recover) return;
  const auto check = [this](auto observations, const std::string& origin, const Ruling& ruling) {
    const bool is_told = ruling.refusal.has_value();
    return state_->check(*this, observations,
                         {.origin = is_told ? state_->origin_for_all(origin) : origin}, ruling);
  };
  run.recovery.emplace(*this, communicator, adapter, run.points, check,
                       [this] { state_->tally(*this); });
}

GuardedRun::~GuardedRun() = default;

Guard& GuardedRun::guard() const { return state_->guard; }

void GuardedRun::start() {
  State& run = *state_;
  run.adapter.share_weights();
  run.adapter.remember_buffers();
  run.scan.exempt_present(Scanned::live);
  if (run.settings.owns_checkpoints) {
    // Only rank 0's directory counts.
    const std::string directory = run.communicator.broadcast(run.guard.options().directory);
    run.saves_at_stop = !directory.empty();
  }
  if (run.points.start(run.settings.owns_checkpoints)) {
    run.forget_what_was_loaded_over();
    if (run.recovery) run.recovery->note_load(true);
  }
  if (run.points.has_passed_over()) run.log.keep_earlier_rows();
  run.log.start();
}

void GuardedRun::open_log() { state_->log.open(); }

// The verdict, and what follows it

Verdict GuardedRun::judge(const Pass& pass, bool may_retry) {
  State& run = *state_;
  const auto check = [&](const Ruling& ruling) {
    return pass ? run.run_and_check(*this, pass, may_retry, ruling)
                : run.check_observed(*this, {}, ruling);
  };
  if (!run.recovery) return run.judge(*this, [&] { return check({}); });
  run.recovery->tell_of_no_trials();
  return run.judge(*this, [&] { return run.recovery->judge_untried(check, nullptr); });
}

Verdict GuardedRun::judge(BatchRunner& batch, bool may_retry) {
  State& run = *state_;
  if (run.recovery) return run.judge(*this, [&] { return run.recovery->judge(batch, may_retry); });
  return judge([&](bool probed) { return batch.train(whole_batch(batch), probed); }, may_retry);
}

Verdict GuardedRun::State::judge_observed(GuardedRun& run, BatchRunner* rerun) {
  const auto check = [&](const Ruling& ruling) { return check_observed(run, {}, ruling); };
  return judge(run, [&] { return recovery ? recovery->judge_untried(check, rerun) : check({}); });
}

Verdict GuardedRun::State::judge(GuardedRun& run, const std::function<Verdict()>& decide) {
  rolled_back = false;
  next_tally = std::exchange(will_step, false) ? NextTally::may_step : NextTally::only_clips;
  stepped_ahead.reset();
  Verdict verdict;
  try {
    if (recovery) prepare_recovery();
    verdict = decide();
    for (Event& event : verdict.events) event.cause = verdict.cause;
    if (verdict.action == Action::raise) throw TrainingSpikeException(std::move(verdict));
  } catch (const TrainingSpikeException& raised) {
    carry_out(raised.verdict());
    run.end_batch();
    status.note_ending(RunStatus::Ending::raised, raised.what());
    // Only `recover` both goes back and raises, to leave the best state.
    if (raised.verdict().rollback && saves_at_stop) run.save_checkpoint();
    // A launcher ends all ranks when the first one exits, which must not cut off rank 0's row.
    guard.meet();
    points.wait_or_tell();
    throw;
  } catch (const std::exception& error) {
    GuardInternals::forget_batch(guard);
    const bool is_the_guards = dynamic_cast<const Error*>(&error) != nullptr;
    if (is_the_guards) status.note_ending(RunStatus::Ending::failed, error.what());
    // A caller that gets its own error back may go on with the batch.
    if (is_the_guards || adapter.failure_text(error)) {
      undo();
      batch_is_open = false;
    }
    throw;
  }
  run.follow_rates(verdict);
  require_same_step(verdict);
  carry_out(verdict);
  return verdict;
}

void GuardedRun::follow_rates(Verdict& verdict) const {
  const State& run = *state_;
  if (!run.recovery || !verdict.applied) return;
  verdict.lr_scale = run.record().lr_scale(verdict.batch) * run.recovery->lr_scale(verdict.batch);
}

Verdict GuardedRun::State::run_and_check(GuardedRun& run, const Pass& pass, bool may_retry,
                                         const Ruling& ruling) {
  // The second attempt must meet the same dropout masks, whatever was drawn since the batch.
  if (may_retry) adapter.remember_generators(Moment::pass_begun);
  run.or_fail_together([&] { pass(false); });
  Verdict verdict = check_observed(run, {.can_retry = may_retry}, ruling);
  if (!verdict.retry || !may_retry) return verdict;

  undo();
  adapter.restore_generators(Moment::pass_begun);
  std::string origin;
  run.or_fail_together([&] { origin = pass(true); });
  return check_observed(run, {.origin = origin_for_all(origin)}, ruling);
}

// Gradients that are averaged in the backward pass spread a NaN to all ranks, and only the rank
// that made it saw it being born.
std::string GuardedRun::State::origin_for_all(const std::string& own) {
  if (adapter.gradients().has(Placement::local)) return own;
  guard.meet();
  const std::vector<std::string> origins = communicator.all_gather(own);
  const auto found = std::ranges::find_if_not(origins, &std::string::empty);
  if (found == origins.end() || std::ranges::none_of(origins, &std::string::empty)) return own;
  return fmt::format("{}, on rank {}", *found, found - origins.begin());
}

Verdict GuardedRun::State::check_observed(GuardedRun& run, Attempt attempt, const Ruling& ruling) {
  tally(run);
  std::vector<Observation> observations;
  run.or_fail_together([&] { observations = adapter.take_observations(); });
  return check(run, observations, std::move(attempt), ruling);
}

Verdict GuardedRun::State::check(GuardedRun& run, std::span<const Observation> observations,
                                 Attempt attempt, Ruling ruling) {
  run.or_fail_together([&] {
    if (is_fresh) scan.exempt_present(Scanned::remembered);
    loss_weight = 0;
    for (const Observation& each : observations) {
      guard.observe(each.signal, each.value, each.weight);
      if (each.signal == "loss") loss_weight += each.weight;
    }
  });
  attempt.gradients = &adapter.gradients();
  attempt.scaler_can_back_off = adapter.scaler_can_back_off();
  ruling.may_have_drawn_data = [this] { return batch_is_open && adapter.may_have_drawn_data(); };
  return GuardInternals::check(guard, attempt, ruling);
}

void GuardedRun::State::undo(bool keeps_generators) {
  adapter.drop_observations();
  adapter.clear_gradients();
  adapter.restore_buffers();
  if (batch_is_open && !keeps_generators) adapter.restore_generators(Moment::batch_drawn);
}

// The guard has put a refusal on record by now.
void GuardedRun::State::carry_out(const Verdict& verdict) {
  // Without `recover`, the check has done that.
  if (recovery) GuardInternals::announcer(guard).announce(verdict);
  status.note_verdict();
  note_ending(verdict);
  passed_in_a_row = 0;
  if (!verdict.excluded && verdict.stop != Stop::uneven_data) unanswered_fault.reset();
  // A loop that opens no batch shows its buffers only now, and only a sound batch vouches for them.
  if (verdict.events.empty() && (verdict.applied || verdict.overflow)) settle_exemptions();
  is_fresh = false;
  judges_unopened_batches = judges_unopened_batches || !batch_is_open;
  // An unguarded run keeps what an overflowed batch did, and a healthy run must equal it.
  if (verdict.applied || verdict.overflow) {
    adapter.update_scaler(verdict.overflow);
    if (verdict.overflow) adapter.clear_gradients();
  } else {
    undo(record().kept_of(verdict.batch) != Kept::nothing);
  }
  const bool is_in_place = goes_back_in_place();
  batch_is_open = false;
  if (!verdict.applied && !verdict.events.empty()) adapter.on_refusal(verdict);
  log.begin_row(verdict, loss_weight);
  if (verdict.rollback) is_in_place ? go_back_in_place(verdict) : roll_back(*verdict.rollback);
}

void GuardedRun::State::roll_back(const Rollback& rollback) {
  log.end_row();
  points.roll_back(rollback);
  rolled_back = true;
  forget_what_was_loaded_over();
  log.cut_back();
  const std::int64_t epoch = guard.position().epoch;
  if (!loop_epoch || loop_epoch == epoch || counted_epoch) return;
  report(communicator, guard.options(),
         fmt::format("the rollback returned to epoch {}, so the present loop over batches ends; "
                     "guard.epochs(count) follows that, and a plain count of epochs does not",
                     epoch));
}

void GuardedRun::State::forget_what_was_loaded_over() {
  adapter.drop_observations();
  adapter.clear_gradients();
  note_loaded_state();
}

void GuardedRun::State::note_rate(const Verdict& verdict) {
  if (verdict.applied && recovery) recovery->learn_rate(verdict.batch);
  if (!verdict.applied || !log.has_row()) return;
  if (const auto rate = adapter.learning_rate()) log.set_rate(*rate, verdict.lr_scale);
}

void GuardedRun::apply(const Verdict& verdict, const Pass& pass) {
  State& run = *state_;
  if (!verdict.applied) return counts_as_step(verdict) ? run.adapter.step_schedulers() : void();
  run.note_rate(verdict);
  bool is_first = true;
  const auto evaluate = [&] {
    // The first evaluation is the pass that was judged.
    if (std::exchange(is_first, false)) return verdict.loss;
    double sum = 0;
    double weight = 0;
    or_fail_together([&] {
      run.adapter.clear_gradients();
      pass(false);
      for (const Observation& each : run.adapter.take_observations()) {
        if (each.signal != "loss" || each.weight == 0) continue;
        sum += each.value * each.weight;
        weight += each.weight;
      }
    });
    return average_pass(weight > 0 ? sum / weight : 0, weight);
  };
  if (std::exchange(run.stepped_ahead, std::nullopt)) {
    run.adapter.step_schedulers();
  } else {
    run.adapter.step(verdict.lr_scale, pass ? std::function<double()>(evaluate) : nullptr);
  }
  run.adapter.clear_gradients();
  run.log.stop_clock();
}

void GuardedRun::apply(const Verdict& verdict, BatchRunner& batch) {
  const auto& recovery = state_->recovery;
  apply(verdict, [&](bool probed) {
    return batch.train(recovery ? recovery->plan() : whole_batch(batch), probed);
  });
}

double GuardedRun::average_pass(double loss, double weight) {
  State& run = *state_;
  if (run.communicator.size() == 1) return loss;
  run.guard.meet();
  Gradients& gradients = run.adapter.gradients();
  if (gradients.has(Placement::local)) gradients.average();
  std::array sums{loss * weight, weight};
  run.communicator.sum(sums);
  return sums[0] / sums[1];
}

void GuardedRun::end_batch() {
  if (state_->judges_unopened_batches) state_->adapter.remember_buffers();
  state_->log.end_row();
}

Verdict GuardedRun::check(BatchRunner* rerun) {
  State& run = *state_;
  Verdict verdict = run.judge_observed(*this, rerun);
  run.note_rate(verdict);
  // The device idles until the caller steps.
  if (verdict.applied && verdict.events.empty() && run.adapter.is_on_a_device()) run.log.put_off();
  end_batch();
  return verdict;
}

Verdict GuardedRun::drop(std::string_view reason) {
  State& run = *state_;
  run.adapter.drop_observations();
  run.adapter.clear_gradients();
  run.guard.drop_batch(reason);
  const auto check = [&](const Ruling& ruling) { return run.check(*this, {}, {}, ruling); };
  Verdict verdict = run.judge(*this, [&] {
    return run.recovery ? run.recovery->judge_untried(check, nullptr) : check({});
  });
  apply(verdict);
  end_batch();
  return verdict;
}

namespace {

template <class Work>
Verdict judge_and_apply(GuardedRun& run, Work& work, bool& will_step) {
  will_step = true;
  Verdict verdict = run.judge(work);
  try {
    run.apply(verdict, work);
  } catch (...) {
    run.end_batch();
    throw;
  }
  run.end_batch();
  return verdict;
}

}  // namespace

Verdict GuardedRun::step(const Pass& pass) {
  return judge_and_apply(*this, pass, state_->will_step);
}

Verdict GuardedRun::step(BatchRunner& batch) {
  return judge_and_apply(*this, batch, state_->will_step);
}

std::optional<RecoverySummary> GuardedRun::recovery() const {
  const auto& recovery = state_->recovery;
  return recovery ? std::optional(recovery->summary()) : std::nullopt;
}

// Failures, logs and reports

void GuardedRun::or_fail_together(const std::function<void()>& work) {
  std::optional<std::string> failure;
  try {
    work();
    return;
  } catch (const RankFailure&) {
    throw;
  } catch (const std::exception& error) {
    failure = state_->adapter.failure_text(error);
    if (!failure) throw;
  }
  state_->status.note_ending(RunStatus::Ending::failed, *failure);
  guard().fail(*failure);
}

void GuardedRun::log(std::string name, double value) { state_->log.add(std::move(name), value); }

void GuardedRun::sync_log() { state_->log.sync(); }

std::filesystem::path GuardedRun::folder() const {
  return GuardInternals::record(guard()).folder();
}

void GuardedRun::note_exit(std::optional<std::string> error) {
  state_->status.note_exit(std::move(error));
}

void GuardedRun::tell(std::string_view text) const {
  report(state_->communicator, guard().options(), text);
}

}  // namespace spikeguard::detail
