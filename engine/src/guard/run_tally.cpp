#include <utility>

#include "guard/run_state.hpp"

// How a GuardedRun lets a device go ahead of the verdict; tally.hpp has the idea.
namespace spikeguard::detail {

// After a batch's first pass, and before its values are taken.
void GuardedRun::State::tally(GuardedRun& run) {
  // The device is busy with the pass, so this costs nothing now.
  log.write_put_off();
  if (communicator.size() > 1) run.claim(Claim::has_same_gradients, adapter.has_same_gradients());
  const NextTally kind = std::exchange(next_tally, NextTally::none);
  Tallier* tallier = kind == NextTally::none ? nullptr : adapter.tallier();
  if (tallier == nullptr) return;
  std::optional<Forecast> forecast = GuardInternals::foresee(guard, adapter.gradients());
  if (!forecast || (recovery && !recovery->foresee(*forecast))) return;

  const std::int64_t batch = guard.position().batch;
  run.or_fail_together([&] {
    if (!tallier->begin(*forecast)) return;
    std::optional<double> lr_scale;
    // The first verdict looks at the state that the run began with.
    if (kind == NextTally::may_step && forecast->may_pass && !is_fresh) {
      lr_scale = record().lr_scale(batch) * (recovery ? recovery->lr_scale(batch) : 1);
      if (!tallier->queue_step(*lr_scale)) lr_scale.reset();
    }
    const Tally result = tallier->end();
    GuardInternals::take_tally(guard, result);
    if (result.has_passed) stepped_ahead = lr_scale;
  });
}

void GuardedRun::State::require_same_step(const Verdict& verdict) const {
  if (!stepped_ahead || (verdict.applied && verdict.lr_scale == *stepped_ahead)) return;
  throw Error("the device has made a step that the verdict does not; this is a bug in spikeguard");
}

void GuardedRun::claim(Claim claim, bool holds) {
  GuardInternals::exchange(guard()).claim(claim, holds);
}

bool GuardedRun::take_claim(Claim claim) {
  return GuardInternals::exchange(guard()).take_claim(claim);
}

}  // namespace spikeguard::detail
