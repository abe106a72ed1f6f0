#include <utility>

#include <fmt/format.h>

#include "guard/run_state.hpp"

// How a GuardedRun draws batches, passes over the excluded ones, and ends.
namespace spikeguard::detail {
namespace {

// Counted in excluded batches that follow each other.
constexpr std::int64_t most_rows_for_a_range = 10'000;
constexpr std::int64_t patience_with_a_range = 1'000'000;
constexpr std::int64_t endless_range = 10'000'000;

}  // namespace

bool GuardedRun::next_epoch(bool first) {
  State& run = *state_;
  if (run.stopped) return false;
  const Position& position = run.guard.position();
  if (!first && position.epoch == run.counted_epoch && !run.rolled_back) run.guard.end_epoch();
  run.counted_epoch = position.epoch;
  return true;
}

void GuardedRun::begin_loop() {
  State& run = *state_;
  // Undoes what the caller did at the end of the epoch that the rollback abandoned.
  if (run.rolled_back) {
    run.points.undo_changes();
    run.forget_what_was_loaded_over();
  }
  run.loop_epoch = run.guard.position().epoch;
  run.ending = {};
}

void GuardedRun::note_data_order(const DataOrder& shown) {
  // Later on, a loader may differ on purpose, and its place is checked by the cursor.
  if (guard().position() != Position()) return;
  if (!state_->record().ranges().empty()) guard().meet();
  GuardInternals::record(guard()).note_order(shown);
}

bool GuardedRun::next_batch(Cursor& cursor) {
  State& run = *state_;
  run.batch_is_open = false;
  while (!run.stopped && run.guard.position().epoch == run.loop_epoch) {
    run.rolled_back = false;
    or_fail_together([&] { cursor.follow(); });
    run.take_due_points();
    Cursor::Drawn drawn = Cursor::Drawn::nothing;
    or_fail_together([&] { drawn = cursor.draw(); });
    if (drawn != Cursor::Drawn::batch) {
      run.end_data(drawn);
    } else if (begin_batch()) {
      run.can_reread = cursor.can_go_back();
      return true;
    } else if (run.ending.stop != Stop::uneven_data) {
      or_fail_together([&] { cursor.left_out(); });
    }
  }
  run.loop_epoch.reset();
  // The loop's body may have answered the rollback, as with a lower rate, and that is to stay.
  if (run.rolled_back) run.points.keep_changes();
  run.adapter.remember_buffers();
  run.log.catch_up();
  if (run.stopped && run.saves_at_stop && !std::exchange(run.stop_is_saved, true)) {
    save_checkpoint();
  }
  // Only a caller that counts its epochs with `next_epoch` will say when the last one is over.
  if (run.stopped || !run.counted_epoch) finish();
  return false;
}

// A loop that is not known to be followed by another leaves a checkpoint. That stands before the
// end of its epoch, so that the same loop, run again, draws nothing.
void GuardedRun::State::end_data(Cursor::Drawn drawn) {
  std::optional<RestorePoints::Place> last;
  if (!counted_epoch && wants_last_checkpoint(guard.position())) last = points.here();
  // The others hear a rank that checks, and so learn that it had more.
  note_ending(drawn == Cursor::Drawn::surplus ? guard.check() : guard.end_of_data());
  if (last) save_checkpoint(*last);
}

void GuardedRun::finish_epochs() {
  State& run = *state_;
  if (run.wants_last_checkpoint(run.guard.position())) run.save_checkpoint(run.points.here());
  finish();
}

void GuardedRun::finish() {
  if (state_->recovery) state_->recovery->finish();
  state_->points.wait();
  if (const auto fault = std::exchange(state_->unanswered_fault, std::nullopt)) {
    state_->raise_for_state(*fault);
  }
  if (!state_->stopped) state_->status.note_ending(RunStatus::Ending::finished);
}

bool GuardedRun::stopped() const { return state_->stopped; }

const Verdict& GuardedRun::ending() const { return state_->ending; }

void GuardedRun::State::note_ending(const Verdict& verdict) {
  if (verdict.stop != Stop::none) ending = verdict;
  stopped = stopped || verdict.stop == Stop::requested;
  if (verdict.stop == Stop::requested) status.note_ending(RunStatus::Ending::stopped);
  // What such a check has found in the state is dropped with its batch.
  if (verdict.stop == Stop::uneven_data) GuardInternals::doubt_weights(guard);
}

bool GuardedRun::begin_batch() {
  if (leaves_out_next()) {
    pass_over();
    return false;
  }
  open_batch();
  return true;
}

void GuardedRun::open_batch() {
  State& run = *state_;
  // After `next_batch`, none is due.
  if (run.recovery) run.take_due_snapshot();
  run.settle_exemptions();
  run.can_reread = false;
  run.adapter.remember_buffers();
  run.adapter.remember_generators(Moment::batch_drawn);
  run.batch_is_open = true;
}

Verdict GuardedRun::pass_over() {
  State& run = *state_;
  run.batch_is_open = false;
  run.rolled_back = false;
  if (run.guard.is_excluded(run.guard.position().batch)) run.refuse_endless_range();
  Verdict verdict = run.guard.pass_over();
  run.note_ending(verdict);
  if (++run.passed_in_a_row > most_rows_for_a_range) return verdict;
  run.log.begin_row(verdict, 0);
  run.log.end_row();
  return verdict;
}

// A range that means "all the rest" is sound where the data ends, so that gets its chance first.
void GuardedRun::State::refuse_endless_range() const {
  if (passed_in_a_row < (settings.counts_steps ? 0 : patience_with_a_range)) return;
  const std::int64_t batch = guard.position().batch;
  const std::int64_t last = record().trained_from(batch) - 1;
  if (last - batch < endless_range) return;
  throw InputError(
      fmt::format("batches {0}-{1} are excluded, and the run would draw every one of them before "
                  "its next step; "
                  "take back those that you did not mean with `spikeguard include RUN {0}-{1}`",
                  batch - passed_in_a_row, last));
}

std::int64_t GuardedRun::excluded_so_far() const {
  const auto ranges = state_->record().ranges_in({0, guard().position().batch - 1});
  return static_cast<std::int64_t>(count_batches(ranges));
}

bool GuardedRun::batch_is_open() const { return state_->batch_is_open; }

void GuardedRun::discard_batch() {
  if (state_->batch_is_open) state_->undo();
  state_->batch_is_open = false;
}

}  // namespace spikeguard::detail
