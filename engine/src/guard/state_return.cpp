#include <cmath>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "guard/guard_internals.hpp"
#include "guard/state_review.hpp"

// How a StateReview sends the run back, caps its rate and gives up.
namespace spikeguard {

using Kind = RecoveryLine::Kind;

void StateReview::set_cap(std::optional<double> cap, const std::string& why) {
  const ExclusionLine line =
      RecoveryLine{.kind = Kind::cap, .batch = batch_, .note = why, .cap = cap};
  record_.append({&line, 1});
  tell(fmt::format("batch {}: {}; {}.", batch_, why, describe_cap(cap)));
}

// Where nothing can be compared, a return is the experiment: what comes again at the same place and
// the same size under a lower rate is data, and the rate is given back.
bool StateReview::is_of_the_data(const Event& event) {
  const Exclusions& record = record_.exclusions();
  const auto lines = record.steering();
  if (lines.empty() || lines.back()->kind != Kind::go_back || !lines.back()->cap) return false;
  const Event& then = lines.back()->event;
  const bool is_lasting = event.kind == EventKind::drift;
  const bool is_alike = is_lasting ? then.batch >= 64 && std::abs(event.batch - then.batch) <= 32 &&
                                         std::abs(event.value - then.value) <=
                                             std::abs(then.value - then.expected) / 2
                                   : event.batch == then.batch;
  if (!is_alike || event.kind != then.kind) return false;
  set_cap(cap_before_last_return(record), "the same came again under a lower rate, so it is data");
  return true;
}

std::optional<Verdict> StateReview::after_refusals(const Event& event) {
  if (follows_ || progress_.trusted().empty() || is_of_the_data(event)) return std::nullopt;
  return go_back({batch_, progress_.trusted().back()}, event,
                 "several batches in a row were refused", false);
}

Verdict StateReview::after_sudden_damage(const Event& event, const std::string& why, Trials* trials,
                                         double limit) {
  Damage damage{.batch = batch_, .is_sudden = true};
  if (!progress_.trusted().empty()) damage.better = progress_.trusted().back();
  double least = std::numeric_limits<double>::infinity();
  for (const Progress::Point& point : progress_.trusted()) {
    const auto slot = points_.snapshots().slot_at(point.batch);
    if (trials == nullptr || !slot) continue;
    auto losses = trials->evaluate(trials->plan(), slot).value_or(trials->pass().losses);
    // A broken sample beside the damage must not hide which weights are better.
    for (detail::Losses& part : losses) {
      for (double& loss : part) loss = loss < limit ? loss : limit;
    }
    const double loss = trials->mean_over_ranks(mean_of(trials->plan(), losses));
    if (loss > least) continue;
    least = loss;
    damage.better = point;
  }
  return go_back(damage, event, why, true).value();
}

std::string StateReview::layer_that_moved_first(std::int64_t since) {
  guard_.meet();
  return communicator_.broadcast(first_to_move_.empty()
                                     ? growth_.most_changed(since, adapter_.weight_sizes(), 1)
                                     : first_to_move_);
}

// Empty where the run had better go on as it is, which it cannot if the damage `is_grave`.
std::optional<Verdict> StateReview::go_back(const Damage& damage, Event event,
                                            const std::string& why, bool is_grave) {
  const Exclusions& record = record_.exclusions();
  ReturnPlan plan = plan_return(damage, progress_, record);
  const RecoverySummary spent = summary();
  const auto target = points_.nearest(plan.to_batch);
  std::string why_not;
  if (!target) {
    why_not = "there is no restore point";
  } else if (plan.attempt > 1 && !plan.cap) {
    why_not = "the optimizer has no learning rate to cap";
  } else if (plan.attempt > guard_.options().recovery.max_attempts) {
    why_not = "recovery.max_attempts allows no further return";
    is_grave = true;
  } else if (spent.experiments + spent.redone + static_cast<double>(batch_ - *target) >
             spent.budget) {
    why_not = "recovery.budget allows no further return";
  }
  if (!why_not.empty() && !is_grave) {
    if (!std::exchange(has_told_of_budget_, true)) {
      tell(fmt::format("batch {}: {}, but {}, so the run goes on as it is.", batch_, why, why_not));
    }
    return std::nullopt;
  }

  const bool gives_up = !why_not.empty();
  const std::string layer = layer_that_moved_first(damage.better.batch);
  Verdict verdict = blank_verdict(batch_);
  verdict.action = event.action = gives_up ? Action::raise : Action::rollback;
  verdict.cause = gives_up ? Cause::recipe : Cause::state;
  verdict.reason = gives_up ? describe_giving_up(why, why_not, returns_so_far(record), layer)
                            : fmt::format("{}, so the model's state is damaged; {}", why,
                                          describe_cap(plan.cap));
  // Whoever mends the recipe and starts again has no use for the caps of this run.
  if (gives_up) plan = {.to_batch = damage.better.batch, .attempt = plan.attempt};
  if (const auto to_batch = points_.nearest(plan.to_batch)) {
    verdict.rollback = {
        .to_batch = *to_batch, .excluded = {*to_batch, *to_batch - 1}, .attempt = plan.attempt};
    const ExclusionLine line = RecoveryLine{Kind::go_back, *to_batch, verdict.cause, event,
                                            why,           plan.cap,  plan.attempt,  layer};
    record_.append({&line, 1});
  }
  verdict.events = {std::move(event)};
  tell(describe(verdict, false));
  return verdict;
}

}  // namespace spikeguard
