#include "guard/policy.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "guard/events.hpp"
#include "guard/rollback_plan.hpp"

namespace spikeguard {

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

const Event& deciding_event(const Verdict& verdict) {
  return *std::ranges::max_element(verdict.events, {}, &Event::action);
}

}  // namespace spikeguard
