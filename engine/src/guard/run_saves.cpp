#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "guard/run_state.hpp"

// When a GuardedRun saves its state, and what it does with one that is not fit to be saved.
namespace spikeguard::detail {

void GuardedRun::State::take_due_snapshot() {
  begin_recovering();
  if (!points.snapshot_due()) return;
  settle_exemptions();
  unanswered_fault = points.take_snapshot();
}

void GuardedRun::State::take_due_points() {
  take_due_snapshot();
  if (points.checkpoint_due()) save_checkpoint(points.here());
}

bool GuardedRun::State::wants_last_checkpoint(const Position& position) const {
  const bool are_on = settings.checkpoint_every > 0 || settings.store != nullptr;
  return are_on && !stopped && !unanswered_fault && !points.has_checkpoint_at(position);
}

bool GuardedRun::checkpoint_due() const { return state_->points.checkpoint_due(); }

bool GuardedRun::snapshot_due() const { return state_->points.snapshot_due(); }

bool GuardedRun::save_checkpoint() {
  State& run = *state_;
  or_fail_together([&] {
    if (run.batch_is_open) throw InputError("a checkpoint can only be saved between batches");
  });
  // What the caller does at the end of an abandoned epoch is no part of the run.
  if (run.rolled_back && run.points.has_kept_changes()) {
    run.points.undo_changes();
    run.points.keep_changes();
  }
  const bool is_saved = run.save_checkpoint(run.points.here());
  run.points.wait();
  return is_saved;
}

bool GuardedRun::State::save_checkpoint(const RestorePoints::Place& place) {
  settle_exemptions();
  // A resume keeps the rows before its checkpoint, so they must be on disk first.
  log.sync();
  unanswered_fault = points.save_checkpoint(place);
  return !unanswered_fault;
}

void GuardedRun::load_state(std::string_view state) {
  State& run = *state_;
  run.guard.load(state);
  run.stopped = run.stop_is_saved = false;
  run.rolled_back = false;
  run.points.start_again();
  run.note_loaded_state();
  if (run.recovery) run.recovery->note_load(true);
  run.log.follow();
}

void GuardedRun::save_evidence(std::int64_t batch, int rank, std::string_view bytes, int keep) {
  guard().meet();
  const std::vector<std::string> gathered = state_->communicator.gather(bytes);
  on_rank_zero(state_->communicator, [&] {
    const auto file = write_evidence(guard().options().directory, batch, gathered[rank], keep,
                                     GuardInternals::record(guard()).files());
    tell("the evidence is in " + printable(file.string()));
    return std::string();
  });
}

// State that is not finite

void GuardedRun::State::settle_exemptions() {
  if (std::exchange(is_fresh, false)) scan.exempt_present(Scanned::live);
}

void GuardedRun::withdraw_exemptions(const std::vector<std::string>& names) {
  state_->scan.withdraw_exemptions(names);
}

void GuardedRun::State::note_loaded_state() {
  adapter.remember_buffers();
  if (recovery) recovery->note_load(false);
  is_fresh = false;
  unanswered_fault.reset();
  // An earlier release, or another program, may have saved a NaN as good.
  GuardInternals::doubt_weights(guard);
}

std::optional<std::string> GuardedRun::non_finite_state() {
  state_->settle_exemptions();
  return state_->scan.first_fault(Scanned::live);
}

// The ranks do not meet first, since a framework may save from a signal handler, in mid-batch.
void GuardedRun::require_finite_state() {
  State& run = *state_;
  std::optional<std::string> own_fault = non_finite_state();
  if (own_fault && run.batch_is_open && may_intervene(run.guard.options()) &&
      !run.scan.first_fault(Scanned::remembered)) {
    run.adapter.restore_buffers();
    own_fault = non_finite_state();
  }
  const auto fault = fault_of_any_rank(run.communicator, own_fault);
  if (!fault) return;
  run.raise_for_state(*fault);
  tell(fmt::format("at step {}, {}", run.guard.position().step, *fault));
}

void GuardedRun::State::raise_for_state(const std::string& fault) {
  if (!may_intervene(guard.options())) return;
  const Position& position = guard.position();
  Verdict verdict{.batch = std::max<std::int64_t>(position.batch - 1, 0),
                  .action = Action::raise,
                  .reason = fmt::format("the state at step {} is not fit to be saved: {}",
                                        position.step, fault)};
  GuardInternals::announcer(guard).announce({.kind = EventKind::non_finite,
                                             .signal = std::string(weights_name),
                                             .action = Action::raise,
                                             .batch = verdict.batch,
                                             .since_batch = verdict.batch,
                                             .remedy = verdict.reason});
  status.note_ending(RunStatus::Ending::raised, verdict.reason);
  throw TrainingSpikeException(std::move(verdict));
}

}  // namespace spikeguard::detail
