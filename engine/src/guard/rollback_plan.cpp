#include "guard/rollback_plan.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace spikeguard {
namespace {

// Noise can hide a level that is just past the limit for this many batches.
constexpr std::int64_t level_return_batches = 4;

// So far past the limit that no batch at this level could have passed.
bool is_gross(const Event& event) {
  return std::abs(event.value - event.expected) > 3 * std::abs(event.limit - event.expected);
}

// Whether the detector has since taken the level of that rollback as the normal one.
bool was_accepted(const Event& earlier, const Event& event) {
  return earlier.kind == EventKind::level_shift && earlier.signal == event.signal &&
         std::abs(event.expected - earlier.value) < std::abs(event.expected - earlier.expected);
}

// The rollback whose trouble this event continues, or null.
const RollbackLine* earlier_attempt(const Event& event, const RollbackOptions& options,
                                    const Exclusions& exclusions) {
  const RollbackLine* latest = nullptr;
  for (const RollbackLine* line : exclusions.rollbacks()) {
    if (line->rollback.excluded.last < event.batch) latest = line;
  }
  if (latest == nullptr) return nullptr;
  const std::int64_t calm = event.since_batch - latest->rollback.excluded.last;
  if (calm <= level_return_batches) return latest;
  return calm <= options.probation && !was_accepted(latest->event, event) ? latest : nullptr;
}

// Damage goes with the rollback, if only for one batch. A change of data does not.
bool has_stayed(const Event& event, const RollbackLine& earlier, const Exclusions& exclusions) {
  if (event.kind != EventKind::level_shift || earlier.event.kind != event.kind) return false;
  const std::int64_t last = earlier.rollback.excluded.last;
  return exclusions.trained_before(event.since_batch) <= last ||
         (!is_gross(event) && event.since_batch - last <= level_return_batches);
}

// The newest restore point at or before `batch`, or else the oldest.
std::int64_t restore_point_for(std::span<const std::int64_t> points, std::int64_t batch) {
  const auto after = std::ranges::upper_bound(points, batch);
  return after == points.begin() ? *after : *(after - 1);
}

}  // namespace

std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count) {
  for (; count > 0; --count) {
    const std::int64_t earlier = exclusions.trained_before(batch);
    if (earlier < 0) break;
    batch = earlier;
  }
  return batch;
}

RollbackPlan plan_rollback(const Event& event, const RollbackOptions& options,
                           const History& history) {
  const bool is_level = event.kind == EventKind::level_shift;
  const RollbackLine* earlier = earlier_attempt(event, options, history.exclusions);
  const int attempt = earlier != nullptr ? earlier->rollback.attempt + 1 : 1;
  if (earlier != nullptr && has_stayed(event, *earlier, history.exclusions)) {
    return {.why_not = "the level is still there after a rollback, so it comes from the data",
            .level_stayed = true};
  }
  if (attempt > options.max_attempts) {
    return {.why_not = fmt::format("the trouble is back after {} rollbacks, which is all that "
                                   "rollback.max_attempts allows",
                                   attempt - 1),
            .is_damage = is_level && is_gross(event)};
  }
  const auto points = history.restore_points;
  if (points.empty() || points.front() > event.since_batch) {
    return {.why_not = fmt::format("there is no checkpoint from before batch {} to roll back to",
                                   event.since_batch)};
  }

  // Lasting harm comes from an update, so at least that one has to go.
  std::int64_t lookback =
      std::max(options.lookback, is_level || event.signal == weights_name ? 1 : 0);
  std::int64_t from = event.since_batch;
  std::int64_t newest_allowed = event.batch;
  if (earlier != nullptr && !is_level) {
    // The last attempt did not reach far enough, or its checkpoint is itself at fault.
    lookback = std::max<std::int64_t>(lookback, 1) << std::min(attempt - 1, 16);
    from = std::min(from, earlier->rollback.excluded.first);
    newest_allowed = earlier->rollback.to_batch - 1;
  }
  const std::int64_t first = look_back(history.exclusions, from, lookback);
  const std::int64_t to_batch = restore_point_for(points, std::min(first, newest_allowed));
  return {.rollback = Rollback{.to_batch = to_batch,
                               .excluded = {std::max(first, to_batch), event.batch},
                               .attempt = attempt,
                               .lr_scale = options.lr_scale,
                               .lr_batches = options.lr_scale == 1 ? 0 : options.lr_batches}};
}

}  // namespace spikeguard
