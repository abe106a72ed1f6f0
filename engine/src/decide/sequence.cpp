#include "decide/sequence.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

bool is_eventful(const BatchScores& scores) {
  return !scores.reports.empty() || std::ranges::any_of(scores.means, [](const MeanScore& mean) {
    return mean.judgement.event.has_value();
  });
}

bool is_worth_a_retry(const Event& event) {
  return event.kind == EventKind::non_finite && event.signal != weights_name &&
         event.action != Action::observe;
}

// Under a loss scaler, non-finite gradients of a finite loss are no event. Removes them.
bool take_scaler_overflow(Verdict& verdict, std::span<const RankReport> reports) {
  for (const RankReport& report : reports) {
    for (const Flag& flag : report.flags) {
      if (flag.signal == loss_signal && !std::isfinite(flag.value)) return false;
    }
  }
  return std::erase_if(verdict.events, is_non_finite_gradient) > 0;
}

}  // namespace

Verdict Sequence::decide(Job& job, const Position& position, std::span<const RankReport> reports,
                         const Attempt& attempt) {
  const std::span<RankDetectors> ranks = job.detectors();
  const BatchScores scores{signals_, ranks.front().means(), reports, ranks_, position.batch};
  std::vector<Event> retried = std::exchange(first_attempt_, {});
  Verdict verdict = blank_verdict(position.batch);
  verdict.loss = scores.means[loss_signal].value.value_or(not_measured);
  verdict.applied = true;

  if (is_eventful(scores)) {
    verdict.events = find_events(scores, job.history().exclusions);
    const bool overflow = attempt.scaler_can_back_off && take_scaler_overflow(verdict, reports);
    policy.decide(verdict, job.history());
    if (overflow && verdict.applied) {
      verdict = blank_verdict(position.batch);
      verdict.overflow = true;
      return verdict;
    }
  }

  if (std::ranges::any_of(verdict.events, is_worth_a_retry)) {
    if (attempt.can_retry && retried.empty()) {
      std::ranges::copy_if(verdict.events, std::back_inserter(first_attempt_), is_worth_a_retry);
      verdict = blank_verdict(position.batch);
      verdict.retry = true;
      return verdict;
    }
    retried.clear();
  }

  if (verdict.applied) {
    if (auto parameter = job.prepare_gradients(verdict)) {
      add_overflowed_average(job, verdict, std::move(*parameter));
    }
  }
  for (Event& event : retried) {
    event.transient = true;
    event.action = Action::observe;
    verdict.events.push_back(std::move(event));
  }
  policy.settle(verdict);
  if (verdict.applied) {
    for (RankDetectors& rank : ranks) rank.learn();
  } else {
    refuse(job, position, verdict, scores);
  }
  return verdict;
}

void Sequence::add_overflowed_average(const Job& job, Verdict& verdict,
                                      std::string parameter) const {
  Event event{.kind = EventKind::non_finite,
              .signal = std::string(grad_norm_name),
              .batch = verdict.batch,
              .since_batch = verdict.batch,
              .value = std::numeric_limits<double>::infinity(),
              .expected = not_measured,
              .limit = not_measured,
              .ranks = std::vector<int>(ranks_),
              .parameters = std::move(parameter),
              .origin = "an overflow in the sum over the ranks"};
  std::iota(event.ranks.begin(), event.ranks.end(), 0);
  verdict.events.push_back(std::move(event));
  policy.decide(verdict, job.history());
  if (!verdict.applied) return;
  // Zeroing would drop exactly the largest elements.
  verdict.action = verdict.events.back().action = Action::skip;
  verdict.applied = false;
}

void Sequence::refuse(Job& job, const Position& position, const Verdict& verdict,
                      const BatchScores& scores) const {
  const Event& cause = detail::deciding_event(verdict);
  const Exclusions& exclusions = job.history().exclusions;
  const SkipLine skip{cause, position.epoch, position.batch_in_epoch, ranks_,
                      flagged_values(scores)};
  std::vector<ExclusionLine> lines;
  if (verdict.rollback) {
    lines.emplace_back(RollbackLine{*verdict.rollback, cause});
  } else {
    // Excluding this batch would not help, and would let a restart run on into the same trouble.
    const bool gave_up =
        cause.action == Action::raise && !verdict.reason.empty() && exclusions.rollback_count() > 0;
    if (cause.signal == weights_name || gave_up) return;
    lines.emplace_back(skip);
  }
  if (cause.action == Action::raise) {
    const std::int64_t first = look_back(exclusions, position.batch, options_.lookback);
    if (first < position.batch) {
      lines.emplace_back(ExcludeLine{{first, position.batch - 1},
                                     fmt::format("lookback from batch {}", position.batch)});
    }
  }
  job.record(lines);
  for (RankDetectors& rank : job.detectors()) rank.learn(skip);
}

}  // namespace spikeguard
