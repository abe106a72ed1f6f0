#include "decide/policy.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "decide/events.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

struct RollbackPlan {
  std::optional<Rollback> rollback;
  std::string why_not;
  // A rollback did not remove this level, so it belongs to the data and is no damage.
  bool level_stayed = false;
  // Every rollback removed this level, and it came back. It must not be accepted.
  bool is_damage = false;
};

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

// Where to go back to and what to exclude. It follows from the record alone, so the attempts are
// counted across restarts, and a later run with the same file decides the same.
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

}  // namespace

std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count) {
  for (; count > 0; --count) {
    const std::int64_t earlier = exclusions.trained_before(batch);
    if (earlier < 0) break;
    batch = earlier;
  }
  return batch;
}

const SignalOptions& Policy::options_of(const std::string& signal) const {
  if (signal == loss_name) return options_->loss;
  if (signal == grad_norm_name) return options_->grad_norm;
  return options_->signals.at(signal);
}

Action Policy::wanted_action(const Event& event, const History& history) const {
  const bool has_checkpoints = !history.restore_points.empty();
  if (event.signal == weights_name) {
    const bool may_roll_back = options_->on_non_finite_gradient != Action::raise;
    return has_checkpoints && may_roll_back ? Action::rollback : Action::raise;
  }
  if (is_non_finite_gradient(event)) return options_->on_non_finite_gradient;
  const SignalOptions& signal = options_of(event.signal);
  if (event.kind == EventKind::drift) return signal.on_drift;
  if (event.kind == EventKind::level_shift) {
    const bool by_default = has_checkpoints && event.signal == loss_name;
    return signal.on_level_shift.value_or(by_default ? Action::rollback : Action::observe);
  }
  return signal.on_spike.value_or(event.signal == grad_norm_name ? Action::clip : Action::skip);
}

void Policy::decide(Verdict& verdict, const History& history) const {
  verdict.action = Action::observe;
  for (Event& event : verdict.events) {
    event.action = wanted_action(event, history);
    if (event.action == Action::rollback) {
      const RollbackPlan plan = plan_rollback(event, options_->rollback, history);
      const bool optional = event.kind == EventKind::level_shift && !plan.is_damage &&
                            (plan.level_stayed || !options_of(event.signal).on_level_shift);
      if (!plan.rollback) {
        event.action = optional ? Action::observe : Action::raise;
        if (!optional || verdict.reason.empty()) verdict.reason = plan.why_not;
      } else if (!verdict.rollback) {
        verdict.rollback = plan.rollback;
      }
    }
    verdict.action = std::max(verdict.action, event.action);
  }
  if (verdict.action != Action::rollback) verdict.rollback.reset();
  verdict.applied = verdict.action < Action::skip;
}

std::optional<std::string> Policy::why_over_budget(std::int64_t batch) const {
  const SkipBudget& budget = options_->budget;
  if (skips_in_a_row_ > budget.in_a_row) {
    return fmt::format("{} batches in a row were skipped, and budget.in_a_row allows {}",
                       skips_in_a_row_, budget.in_a_row);
  }
  // Early in a run the share is of the batches so far, but a single burst stays allowed.
  const auto seen = std::min<std::int64_t>(batch + 1, budget.window);
  const double burst = std::min<double>(budget.in_a_row, budget.share * budget.window);
  if (static_cast<double>(recent_skips_.size()) >
      std::max(burst, budget.share * static_cast<double>(seen))) {
    return fmt::format("{} of the last {} batches were skipped, and budget.share allows {:g}",
                       recent_skips_.size(), seen, budget.share);
  }
  return std::nullopt;
}

void Policy::settle(Verdict& verdict) {
  if (verdict.applied) skips_in_a_row_ = 0;
  for (Event& event : verdict.events) {
    // The gradients of a refused batch are neither clipped nor zeroed.
    if (!verdict.applied && event.action < Action::skip) event.action = Action::observe;
  }
  if (verdict.action != Action::skip) return;
  ++skips_in_a_row_;
  recent_skips_.push_back(verdict.batch);
  while (recent_skips_.front() <= verdict.batch - options_->budget.window) {
    recent_skips_.pop_front();
  }
  if (auto why = why_over_budget(verdict.batch)) {
    verdict.action = Action::raise;
    verdict.reason = std::move(*why);
  }
}

Json Policy::save() const { return {{"in_a_row", skips_in_a_row_}, {"recent", recent_skips_}}; }

void Policy::load(const Fields& state) {
  skips_in_a_row_ = state.small_integer("in_a_row");
  recent_skips_.clear();
  for (const Json& batch : state.array("recent")) {
    if (!batch.is_number_integer()) state.refuse("recent", "a list of batches");
    recent_skips_.push_back(batch.get<std::int64_t>());
  }
}

const Event& detail::deciding_event(const Verdict& verdict) {
  return *std::ranges::max_element(verdict.events, {}, &Event::action);
}

}  // namespace spikeguard
