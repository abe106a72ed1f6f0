#include "decide/rollback_plan.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/format.h>

namespace spikeguard {
namespace {

// Noise can hide a level that is just past the limit for this many batches.
constexpr std::int64_t level_return_batches = 4;

// So far past the limit that no batch at this level could have passed.
bool is_far_out(const Event& event) {
  return std::abs(event.value - event.expected) > 3 * std::abs(event.limit - event.expected);
}

// Whether the detector has since taken the level of that rollback as the normal one.
bool was_accepted(const Event& earlier, const Event& event) {
  return earlier.kind == EventKind::level_shift && earlier.signal == event.signal &&
         std::abs(event.expected - earlier.value) < std::abs(event.expected - earlier.expected);
}

// A signal that is given now and then may have been wrong ever since its last sound value.
std::int64_t first_suspect(const Trouble& trouble) {
  return trouble.onset.is_sparse ? trouble.onset.sound_batch + 1 : trouble.event.since_batch;
}

// The rollback whose trouble this event continues, or null.
const RollbackLine* earlier_attempt(const Trouble& trouble, const RollbackOptions& options,
                                    const Exclusions& exclusions) {
  const Event& event = trouble.event;
  const RollbackLine* latest = nullptr;
  for (const RollbackLine* line : exclusions.rollbacks()) {
    if (line->rollback.excluded.last < event.batch) latest = line;
  }
  if (latest == nullptr) return nullptr;
  const std::int64_t calm = first_suspect(trouble) - latest->rollback.excluded.last;
  if (calm <= level_return_batches) return latest;
  // Trouble that comes at a step cannot be back before the undone steps are done again.
  const std::int64_t undone = latest->event.since_batch - latest->rollback.excluded.first;
  return calm - std::max<std::int64_t>(undone, 0) <= options.probation &&
                 !was_accepted(latest->event, event)
             ? latest
             : nullptr;
}

// Damage goes with the rollback, if only for one batch. A change of data does not.
bool has_stayed(const Trouble& trouble, const RollbackLine& earlier, const Exclusions& exclusions) {
  const std::int64_t last = earlier.rollback.excluded.last;
  const std::int64_t since = first_suspect(trouble);
  return exclusions.trained_before(since) <= last ||
         (!is_far_out(trouble.event) && since - last <= level_return_batches);
}

// A change that is tied to the count of steps is back once the undone steps are done again. One
// step proves nothing, since the next bad batch would do the same.
bool is_back_at_its_step(const Trouble& trouble, const RollbackLine& earlier, int lookback,
                         const Exclusions& exclusions) {
  const auto [first, last] = earlier.rollback.excluded;
  const auto undone = std::min<std::int64_t>(lookback, earlier.event.since_batch - first);
  const std::int64_t redone_from = look_back(exclusions, trouble.event.since_batch, undone);
  return trouble.is_moderate && trouble.is_steady_step && undone >= 2 && redone_from > last &&
         exclusions.trained_before(redone_from) <= last;
}

// Bursts of hard data go away with each rollback too. They differ in that they keep coming.
bool has_come_before(const Trouble& trouble, const Exclusions& exclusions) {
  const Event& event = trouble.event;
  const auto is_alike = [&](const RollbackLine* line) {
    const Event& other = line->event;
    const double ratio = (event.value - event.expected) / (other.value - other.expected);
    return other.kind == event.kind && other.signal == event.signal && other.batch < event.batch &&
           line->rollback.attempt == 1 && ratio > 1.0 / 3 && ratio < 3;
  };
  return trouble.is_moderate && std::ranges::count_if(exclusions.rollbacks(), is_alike) >= 2;
}

// Without those after which the next batch was refused, which shows a change in the data.
std::int64_t rollbacks_since(std::int64_t first, std::int64_t batch, const Exclusions& exclusions) {
  return std::ranges::count_if(exclusions.rollbacks(), [&](const RollbackLine* line) {
    const std::int64_t last = line->rollback.excluded.last;
    return last >= first && last < batch && exclusions.skip_at(last + 1) == nullptr;
  });
}

// The newest restore point at or before `batch`, or else the oldest.
std::int64_t restore_point_for(std::span<const std::int64_t> points, std::int64_t batch) {
  const auto after = std::ranges::upper_bound(points, batch);
  return after == points.begin() ? *after : *(after - 1);
}

// The batches that a first attempt excludes.
BatchRange suspects_of(const Trouble& trouble, int lookback, const Exclusions& exclusions) {
  const Event& event = trouble.event;
  if (event.signal == weights_name) {
    // The batch in hand only met the state. If it is not the one before, retracing finds which.
    const std::int64_t before = look_back(exclusions, event.batch, 1);
    return {before, std::max(before, event.batch - 1)};
  }
  // Lasting harm comes from an update, so at least that one has to go.
  if (event.kind == EventKind::level_shift) lookback = std::max(lookback, 1);
  const std::int64_t first = look_back(exclusions, event.since_batch, lookback);
  if (!trouble.onset.is_sparse) return {first, event.batch};
  // The batches that passed while the signal was not given have done nothing.
  return {std::min(first, trouble.onset.sound_batch), event.since_batch};
}

}  // namespace

RollbackPlan plan_rollback(const Trouble& trouble, const GuardOptions& guard_options,
                           bool by_default, const History& history) {
  const RollbackOptions& options = guard_options.rollback;
  const Event& event = trouble.event;
  const Exclusions& exclusions = history.exclusions;
  const bool is_level = event.kind == EventKind::level_shift;
  const RollbackLine* earlier = earlier_attempt(trouble, options, exclusions);
  const int attempt = earlier != nullptr ? earlier->rollback.attempt + 1 : 1;
  if (is_level && earlier != nullptr && earlier->event.kind == event.kind) {
    if (has_stayed(trouble, *earlier, exclusions)) {
      return {.why_not = "the level is still there after a rollback, so it comes from the data",
              .level_stayed = true,
              .is_of_the_data = true};
    }
    if (is_back_at_its_step(trouble, *earlier, options.lookback, exclusions)) {
      return {.why_not =
                  "the level is back at the same step after a rollback, so it is taken for "
                  "a planned change",
              .level_stayed = true};
    }
  }
  if (attempt > options.max_attempts) {
    return {.why_not = fmt::format("the trouble is back after {} rollbacks, which is all that "
                                   "rollback.max_attempts allows",
                                   attempt - 1),
            .is_damage = is_level && is_far_out(event)};
  }
  if (by_default && is_level && earlier == nullptr && has_come_before(trouble, exclusions)) {
    return {.why_not = "such levels keep coming back, so they are taken for data"};
  }
  // Rollbacks that each seem to help must not use up the data either.
  const std::int64_t window = guard_options.budget.window;
  const std::int64_t lately = rollbacks_since(event.batch - window, event.batch, exclusions);
  if (by_default && lately > options.max_attempts) {
    return {
        .why_not = fmt::format("{} rollbacks in the last {} batches have not ended the trouble, "
                               "which is more than rollback.max_attempts allows",
                               lately, window),
        .is_damage = is_level && is_far_out(event)};
  }
  const auto points = history.restore_points;
  if (points.empty() || points.front() > event.since_batch) {
    return {.why_not = fmt::format("there is no checkpoint from before batch {} to roll back to",
                                   event.since_batch)};
  }

  BatchRange suspects = suspects_of(trouble, options.lookback, exclusions);
  std::int64_t newest_allowed = event.batch;
  if (earlier != nullptr && !is_level) {
    // The last attempt did not reach far enough, or its checkpoint is itself at fault.
    const int doublings = attempt - (event.signal == weights_name ? 2 : 1);
    const auto lookback = std::int64_t{std::max(options.lookback, 1)} << std::min(doublings, 16);
    const std::int64_t from = std::min(event.since_batch, earlier->rollback.excluded.first);
    suspects.first = std::min(suspects.first, look_back(exclusions, from, lookback));
    newest_allowed = earlier->rollback.to_batch - 1;
  }
  const std::int64_t to_batch = restore_point_for(points, std::min(suspects.first, newest_allowed));
  const std::int64_t first = std::max(suspects.first, to_batch);
  return {.rollback = Rollback{.to_batch = to_batch,
                               .excluded = {first, std::max(first, suspects.last)},
                               .attempt = attempt,
                               .lr_scale = options.lr_scale,
                               .lr_batches = options.lr_scale == 1 ? 0 : options.lr_batches}};
}

std::int64_t excluded_in_vain_since(const Exclusions& exclusions, std::int64_t batch, int window) {
  const std::vector<const RollbackLine*> lines = exclusions.rollbacks();
  std::int64_t since = batch;
  for (const RollbackLine* line : lines | std::views::reverse) {
    const auto [first, last] = line->rollback.excluded;
    if (first < since && since - last <= window) since = first;
  }
  return since;
}

bool retraces_spoilt_state(const Exclusions& exclusions, std::int64_t batch) {
  const RollbackLine* line = exclusions.last_rollback();
  if (line == nullptr || line->event.signal != weights_name) return false;
  // What is tied to a step comes back as many batches later as were excluded.
  const auto [first, last] = line->rollback.excluded;
  return batch > line->rollback.to_batch && batch - (last - first + 1) <= line->event.batch;
}

std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count) {
  for (; count > 0; --count) {
    const std::int64_t earlier = exclusions.trained_before(batch);
    if (earlier < 0) break;
    batch = earlier;
  }
  return batch;
}

}  // namespace spikeguard
