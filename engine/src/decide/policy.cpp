#include "decide/policy.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {

const SignalOptions& Policy::options_of(const std::string& signal) const {
  if (signal == loss_name) return options_->loss;
  if (signal == grad_norm_name) return options_->grad_norm;
  return options_->signals.at(signal);
}

Action Policy::action_on_spike(const Trouble& trouble, const History& history) const {
  const Event& event = trouble.event;
  const bool is_gradient = event.signal == grad_norm_name;
  if (const auto chosen = options_of(event.signal).on_spike) {
    // Clipping to a limit of zero would drop the batch and call it applied.
    return chosen == Action::clip && event.limit <= 0 ? Action::observe : *chosen;
  }
  if (trouble.grade == Grade::gross) {
    const bool may_clip =
        !trouble.has_lasted || options_->loss.on_spike == Action::observe || options_->recover;
    if (is_gradient && may_clip && event.limit > 0) return Action::clip;
    return is_gradient && options_->recover ? Action::observe : Action::skip;
  }
  if (!std::isfinite(event.value)) return Action::skip;
  // A run that has needed a cap is not healthy, and one such gradient hurts it at any rate.
  const bool is_frail = options_->recover && history.exclusions.cap_at(event.batch);
  if (is_frail && is_gradient && trouble.grade != Grade::recurring && event.limit > 0)
    return Action::clip;
  // A user who takes a batch back has looked at it.
  if (trouble.grade < Grade::unusual || history.exclusions.was_included(event.batch) ||
      options_->recover) {
    return Action::observe;
  }
  if (!is_gradient) return Action::skip;
  return event.limit > 0 ? Action::clip : Action::observe;
}

// A rollback excludes all batches since the run was well, and most ruin comes from the recipe and
// not from them. So by default it is tried once, and only where it costs few batches.
Action Policy::action_on_ruin(const Trouble& trouble, const History& history) const {
  const SignalOptions& loss = options_->loss;
  if (loss.on_level_shift || loss.on_drift != Action::observe) {
    return std::max(loss.on_level_shift.value_or(Action::observe), loss.on_drift);
  }
  if (loss.on_spike == Action::observe || options_->recover) return Action::observe;
  const Event& event = trouble.event;
  const bool was_tried = std::ranges::any_of(history.exclusions.rollbacks(), [&](const auto* line) {
    return line->event.kind == EventKind::drift && line->rollback.excluded.last < event.batch;
  });
  const bool is_cheap = event.batch - event.since_batch <= options_->budget.window;
  return is_cheap && !was_tried && !history.restore_points.empty() ? Action::rollback
                                                                   : Action::raise;
}

Action Policy::wanted_action(const Trouble& trouble, const History& history) const {
  const Event& event = trouble.event;
  const bool has_checkpoints = !history.restore_points.empty();
  if (event.signal == weights_name) {
    const bool may_roll_back = options_->on_non_finite_gradient != Action::raise;
    return has_checkpoints && may_roll_back ? Action::rollback : Action::raise;
  }
  if (is_non_finite_gradient(event)) return options_->on_non_finite_gradient;
  if (trouble.grade == Grade::ruin) return action_on_ruin(trouble, history);
  const SignalOptions& signal = options_of(event.signal);
  if (event.kind == EventKind::drift) return signal.on_drift;
  if (event.kind != EventKind::level_shift) return action_on_spike(trouble, history);

  const bool is_suspect =
      trouble.grade == Grade::gross ||
      (trouble.grade == Grade::unusual && !history.exclusions.was_included(event.since_batch));
  const bool by_default =
      has_checkpoints && event.signal == loss_name && is_suspect && !options_->recover;
  const Action action =
      signal.on_level_shift.value_or(by_default ? Action::rollback : Action::observe);
  if (trouble.grade != Grade::gross) return action;
  return std::max(action, action_on_spike(trouble, history));
}

// Plans the rollback that the trouble asks for, or else settles on what to do without one.
void Policy::try_rollback(Verdict& verdict, Trouble& trouble, const History& history) const {
  Event& event = trouble.event;
  const SignalOptions* signal = event.signal == weights_name ? nullptr : &options_of(event.signal);
  const bool by_default =
      signal == nullptr || (event.kind == EventKind::level_shift && !signal->on_level_shift &&
                            signal->on_spike != Action::rollback);
  RollbackPlan plan = plan_rollback(trouble, *options_, by_default, history);
  if (plan.rollback) {
    if (!verdict.rollback) verdict.rollback = plan.rollback;
    return;
  }
  const bool may_go_on = event.kind == EventKind::level_shift && !plan.is_damage &&
                         (plan.level_stayed || !signal->on_level_shift);
  if (!may_go_on) {
    event.action = Action::raise;
  } else if (trouble.grade == Grade::gross) {
    event.action = signal->on_spike == Action::raise ? Action::raise : Action::skip;
  } else {
    event.action = Action::observe;
    // A level that is still climbing has stayed only because the rollback was too short.
    trouble.is_planned = plan.level_stayed && trouble.is_steady_step &&
                         (plan.is_of_the_data || trouble.is_at_a_meant_level);
  }
  if (may_go_on && plan.level_stayed && !trouble.is_steady_step) {
    plan.why_not = "the level is still there after a rollback";
  }
  if (!may_go_on || verdict.reason.empty()) verdict.reason = std::move(plan.why_not);
}

void Policy::decide(Verdict& verdict, std::span<Trouble> troubles, const History& history) const {
  verdict.action = Action::observe;
  verdict.events.clear();
  for (Trouble& trouble : troubles) {
    Event& event = trouble.event;
    event.action = wanted_action(trouble, history);
    if (event.action == Action::rollback) try_rollback(verdict, trouble, history);
    // What the advice would leave to the user, `recover` sees to by itself.
    if (!options_->recover || event.action >= Action::skip)
      event.remedy = advice_on(trouble, history);
    if (event.action == Action::raise &&
        (trouble.grade == Grade::ruin || !verdict.reason.empty())) {
      event.remedy += advice_to_take_back(event.batch, event.batch, history);
    }
    verdict.action = std::max(verdict.action, event.action);
    verdict.events.push_back(event);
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

void Policy::count_skip(std::int64_t batch) {
  ++skips_in_a_row_;
  recent_skips_.push_back(batch);
  while (recent_skips_.front() <= batch - options_->budget.window) recent_skips_.pop_front();
}

std::string Policy::advice_to_take_back(std::int64_t since, std::int64_t batch,
                                        const History& history) const {
  since = excluded_in_vain_since(history.exclusions, since, options_->budget.window);
  if (since >= batch) return {};
  BatchSet in_vain;
  in_vain.insert({since, batch});
  // What the user excluded is no mistake of the guard's.
  for (const BatchRange range : history.exclusions.by_hand().ranges()) in_vain.erase(range);
  return advice_to_include(in_vain.ranges());
}

void Policy::settle(Verdict& verdict, const History& history) {
  if (verdict.applied) skips_in_a_row_ = 0;
  for (Event& event : verdict.events) {
    // The gradients of a refused batch are neither clipped nor zeroed.
    if (!verdict.applied && event.action < Action::skip) event.action = Action::observe;
  }
  if (verdict.action != Action::skip) return;
  count_skip(verdict.batch);
  auto why = why_over_budget(verdict.batch);
  if (!why) return;
  verdict.action = Action::raise;
  verdict.reason = std::move(*why) + (verdict.reason.empty() ? "" : "; " + verdict.reason);
  if (options_->recover && verdict.cause != Cause::hardware) verdict.cause = Cause::recipe;
  Event& cause = *std::ranges::max_element(verdict.events, {}, &Event::action);
  const auto spent = skips_in_a_row_ > options_->budget.in_a_row
                         ? std::min<std::ptrdiff_t>(skips_in_a_row_, std::ssize(recent_skips_))
                         : std::ssize(recent_skips_);
  cause.action = Action::raise;
  cause.remedy = advice_on_giving_up(cause) +
                 advice_to_take_back(*(recent_skips_.end() - spent), verdict.batch, history);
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
