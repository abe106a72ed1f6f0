#include "guard/run_state.hpp"

// How a GuardedRun recovers in a loop whose data it cannot read again, such as a framework's.
namespace spikeguard::detail {

void GuardedRun::State::begin_recovering() {
  if (!recovery || std::exchange(has_begun_recovering, true)) return;
  if (guard.position().batch == 0) recovery->begin_run();
}

void GuardedRun::State::prepare_recovery() {
  const bool in_place = goes_back_in_place();
  if (in_place && asks_for_rollback(guard.options())) {
    throw InputError(
        "the action rollback must read the data again, so it needs a loop over batches() with a "
        "loader; recover goes back by itself, without that action");
  }
  begin_recovering();
  // This is the first that the guard hears of the batch, whose pass has moved the buffers already.
  if (!batch_is_open && points.snapshot_due()) {
    adapter.set_buffers_aside();
    adapter.restore_buffers();
    take_due_snapshot();
    adapter.bring_buffers_back();
  }
  recovery->begin_batch(in_place);
}

void GuardedRun::State::go_back_in_place(const Verdict& verdict) {
  // A verdict on the weights has not moved past its batch.
  Position next = guard.position();
  next.batch_in_epoch += verdict.batch + 1 - next.batch;
  next.batch = verdict.batch + 1;
  points.roll_back(verdict.rollback.value(), true);
  next.step = guard.position().step;
  GuardInternals::move_to(guard, next);
  forget_what_was_loaded_over();
}

bool GuardedRun::leaves_out_next() {
  State& run = *state_;
  run.begin_recovering();
  const std::int64_t batch = run.guard.position().batch;
  return run.record().contains(batch) && run.record().kept_of(batch) == Kept::nothing;
}

bool GuardedRun::counts_as_step(const Verdict& verdict) const {
  return verdict.applied || (verdict.excluded && state_->record().kept_of(verdict.batch) ==
                                                     Kept::generators_and_schedule);
}

}  // namespace spikeguard::detail
