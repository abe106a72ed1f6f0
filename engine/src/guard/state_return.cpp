#include <algorithm>
#include <array>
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
  // After a return in place, the older weights meet the same kind of data at once.
  const std::int64_t latest = same_place_again(*lines.back());
  const bool is_as_large =
      std::abs(event.value - then.value) <= std::abs(then.value - then.expected) / 2;
  const bool is_alike = is_lasting  ? then.batch >= 64 && event.batch >= then.batch - 32 &&
                                          event.batch <= latest + 32 && is_as_large
                        : in_place_ ? trained_.ranges_in({then.batch, batch_}).empty()
                                    : event.batch == then.batch;
  if (!is_alike || event.kind != then.kind) return false;
  set_cap(cap_before_last_return(record), "the same came again under a lower rate, so it is data");
  return true;
}

std::optional<Verdict> StateReview::after_refusals(const Event& event, Trials* trials) {
  if (follows_ || progress_.trusted().empty()) return std::nullopt;
  const Trials::Slot older = oldest_trusted_slot();
  if (trials != nullptr && older && event.signal == loss_name) {
    const double then =
        trials->mean_over_ranks(trials->evaluate_plan(anchor_slot() ? anchor_slot() : older));
    const double now = trials->mean_over_ranks(trials->evaluate_plan());
    trials->log_probe(now, then);
    const double halfway = (now + progress_.best()) / 2;
    if (!std::isfinite(then) || then >= halfway) return std::nullopt;
  } else if (is_of_the_data(event)) {
    return std::nullopt;
  }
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
  if (std::isfinite(least)) trials->log_probe(trials->mean_over_ranks(trials->own_loss()), least);
  return go_back(damage, event, why, true).value();
}

std::string StateReview::layer_that_moved_first(std::int64_t since) {
  guard_.meet();
  return communicator_.broadcast(first_to_move_.empty()
                                     ? growth_.most_changed(since, adapter_.weight_sizes(), 1)
                                     : first_to_move_);
}

// Returns in place

void StateReview::note_verdict(const Verdict& verdict) {
  if (in_place_ && (verdict.applied || verdict.overflow)) {
    (verdict.applied ? trained_ : overflowed_).insert({verdict.batch, verdict.batch});
  }
}

void StateReview::record_return(RecoveryLine line, Rollback& rollback) {
  if (in_place_) {
    rollback.excluded.last = batch_;
    line.in_place = {trained_.ranges_in(rollback.excluded),
                     overflowed_.ranges_in(rollback.excluded), progress_.given_rate};
    trained_.erase(rollback.excluded);
    overflowed_.erase(rollback.excluded);
  }
  std::vector<ExclusionLine> lines{std::move(line)};
  if (in_place_) lines.emplace_back(ExcludeLine{rollback.excluded, "taken back by the return"});
  record_.append(lines);
}

// The batches were sound, and only the run that met them was not.
void StateReview::take_back_exclusions(const std::string& why) {
  const Exclusions& record = record_.exclusions();
  BatchSet later;
  for (const RecoveryLine* line : record.steering()) {
    if (!line->in_place) continue;
    const BatchRange rest{std::max(line->batch, guard_.position().batch), line->event.batch};
    for (const BatchRange part : record.ranges_in(rest)) later.insert(part);
  }
  std::vector<ExclusionLine> lines;
  for (const BatchRange range : later.ranges()) lines.emplace_back(IncludeLine{range, why});
  if (!lines.empty()) record_.append(lines);
}

// The losses cannot show that this is another run if the record excludes its first batches.
void StateReview::begin_run() {
  for (const auto& [name, value] : adapter_.state().settings()) {
    if (name.starts_with("lr of")) progress_.given_rate = std::max(progress_.given_rate, value);
  }
  const auto lines = record_.exclusions().steering();
  if (lines.empty() || !lines.back()->in_place || !detail::may_intervene(guard_.options())) return;
  const double then = lines.back()->in_place->given_rate;
  std::array differs{then > 0 && then != progress_.given_rate ? 1.0 : 0.0};
  communicator_.sum(differs);
  if (differs[0] == 0 && lines.back()->cause != Cause::recipe) return;
  const std::string why =
      differs[0] == 0 ? "the run on record gave up"
                      : fmt::format("the run on record had a learning rate of {:.6g}", then);
  set_cap(std::nullopt, fmt::format("{}, so {}", why, judged_anew));
  take_back_exclusions(why);
}

// Empty where the run had better go on as it is, which it cannot if the damage `is_grave`.
std::optional<Verdict> StateReview::go_back(const Damage& damage, Event event,
                                            const std::string& why, bool is_grave) {
  const Exclusions& record = record_.exclusions();
  ReturnPlan plan = plan_return(damage, progress_, record);
  const RecoverySummary spent = summary();
  const auto target = points_.nearest(plan.to_batch, in_place_);
  std::string why_not;
  if (!target) {
    why_not = "there is no restore point";
  } else if (plan.attempt > 1 && !plan.cap) {
    why_not = "the optimizer has no learning rate to cap";
  } else if (plan.attempt > guard_.options().recovery.max_attempts) {
    why_not = "recovery.max_attempts allows no further return";
    is_grave = true;
  } else if (spent.experiments + spent.redone +
                 static_cast<double>(batch_ -
                                     (in_place_ ? record.trained_from(*target) : *target)) >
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
  if (const auto to_batch = points_.nearest(plan.to_batch, in_place_)) {
    verdict.rollback = {
        .to_batch = *to_batch, .excluded = {*to_batch, *to_batch - 1}, .attempt = plan.attempt};
    record_return(
        {Kind::go_back, *to_batch, verdict.cause, event, why, plan.cap, plan.attempt, layer},
        *verdict.rollback);
  }
  verdict.events = {std::move(event)};
  tell(describe(verdict, false));
  return verdict;
}

}  // namespace spikeguard
