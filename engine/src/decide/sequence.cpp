#include "decide/sequence.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

bool is_worth_a_retry(const Event& event) {
  return event.kind == EventKind::non_finite && event.signal != weights_name &&
         event.action != Action::observe;
}

bool is_drift_of_loss(const Trouble& trouble) {
  return trouble.event.kind == EventKind::drift && trouble.event.signal == loss_name;
}

// Under a loss scaler, non-finite gradients of a finite loss are no event. Removes them.
bool take_scaler_overflow(std::vector<Trouble>& troubles, std::span<const RankReport> reports) {
  for (const RankReport& report : reports) {
    for (const Flag& flag : report.flags) {
      if (flag.signal == loss_signal && !std::isfinite(flag.value)) return false;
    }
  }
  return std::erase_if(troubles,
                       [](const Trouble& each) { return is_non_finite_gradient(each.event); }) > 0;
}

// An announced change explains any finite value. Lightning's rule keeps its exact meaning.
void drop_announced(std::vector<Trouble>& troubles, std::span<const Signal> signals) {
  std::erase_if(troubles, [&](const Trouble& each) {
    const auto signal = std::ranges::find(signals, each.event.signal, &Signal::name);
    return std::isfinite(each.event.value) && signal->options.detector.rule == Rule::adaptive;
  });
}

bool is_to_be_asked(const Ruling& ruling, std::span<const Trouble> troubles,
                    std::span<const RankReport> reports) {
  const auto is_of_weights = [](const Trouble& each) { return each.event.signal == weights_name; };
  if (ruling.asks == Ruling::Asks::never) return false;
  if (std::ranges::any_of(troubles, is_of_weights)) return true;
  return ruling.asks == Ruling::Asks::about_any_trouble &&
         (std::ranges::any_of(reports, &RankReport::has_suspects) ||
          std::ranges::any_of(troubles, is_worth_an_experiment));
}

std::optional<Event> event_of_dropping(std::span<const RankReport> reports, std::int64_t batch) {
  std::optional<Event> event;
  for (const RankReport& report : reports) {
    if (!report.drop_reason) continue;
    if (!event) {
      event = {.kind = EventKind::non_finite,
               .batch = batch,
               .since_batch = batch,
               .value = not_measured,
               .expected = not_measured,
               .limit = not_measured,
               .host = report.host,
               .remedy = *report.drop_reason};
    }
    event->ranks.push_back(report.rank);
  }
  return event;
}

// The batch before was refused for the very same values, or an earlier one has shown as much.
bool may_be_drawn_again(const SkipLine& skip, const Exclusions& exclusions) {
  const auto is_same = [](const FlaggedValue& one, const FlaggedValue& other) {
    const bool differ = std::isfinite(one.value) != std::isfinite(other.value) ||
                        std::abs(one.value - other.value) > 1e-4 * std::abs(one.value);
    return one.signal == other.signal && one.rank == other.rank && !differ;
  };
  const SkipLine* before = exclusions.skip_at(skip.event.batch - 1);
  if (before != nullptr && std::ranges::equal(before->flags, skip.flags, is_same)) return true;
  return std::ranges::any_of(exclusions.lines(), [](const ExclusionLine& line) {
    const auto* earlier = std::get_if<SkipLine>(&line);
    return earlier != nullptr && earlier->keeps_generators;
  });
}

void follow_ruling(const Ruling& ruling, Verdict& verdict) {
  verdict.cause = ruling.cause;
  verdict.dropped_samples = ruling.dropped_samples;
  if (verdict.reason.empty()) verdict.reason = ruling.reason;
  if (!ruling.refusal || verdict.action > Action::skip) return;
  Event refusal = *ruling.refusal;
  const auto same = std::ranges::find(verdict.events, refusal.signal, &Event::signal);
  if (same != verdict.events.end()) {
    refusal.origin = same->origin;
    verdict.events.erase(same);
  }
  verdict.events.insert(verdict.events.begin(), std::move(refusal));
  verdict.action = verdict.events.front().action = Action::skip;
  verdict.applied = false;
}

}  // namespace

Sequence::Sequence(const GuardOptions& options, int ranks)
    : options_(options),
      signals_(signals_of(options)),
      ranks_(ranks),
      policy_(options),
      experience_(signals_.begin(), signals_.end()) {}

Verdict Sequence::decide(Job& job, const Position& position, std::span<const RankReport> reports,
                         const Attempt& attempt, Ruling ruling) {
  // A rank that has dropped the batch takes part in no experiment and no second attempt.
  const std::optional<Event> dropped = event_of_dropping(reports, position.batch);
  if (dropped) ruling = {.refusal = dropped};
  const BatchScores scores{signals_, experience_, job.detectors().front().means(),
                           reports,  ranks_,      position.batch};
  std::vector<Event> retried = std::exchange(first_attempt_, {});
  Verdict verdict = blank_verdict(position.batch);
  verdict.loss = scores.means[loss_signal].value.value_or(not_measured);
  verdict.applied = true;

  std::vector<Trouble> troubles;
  const bool is_announced = std::ranges::any_of(reports, &RankReport::announces_change);
  findings_ = {.is_announced = is_announced};
  if (!reports.empty() || std::ranges::any_of(scores.means, &MeanScore::is_event)) {
    troubles = find_troubles(scores, job.history().exclusions);
    if (is_announced) drop_announced(troubles, signals_);
    const bool overflow = attempt.scaler_can_back_off && take_scaler_overflow(troubles, reports);
    if (options_.recover) findings_.troubles = troubles;
    if (!job.only_watches() && is_to_be_asked(ruling, troubles, reports)) {
      verdict.applied = false;
      verdict.retry = true;
      return verdict;
    }
    for (Trouble& each : troubles) {
      const bool is_finite_loss = each.event.signal == loss_name && std::isfinite(each.event.value);
      if (ruling.is_probed && is_finite_loss) each.grade = std::min(each.grade, Grade::unusual);
    }
    policy_.decide(verdict, troubles, job.history());
    if (overflow && verdict.applied && !ruling.refusal) {
      verdict = blank_verdict(position.batch);
      verdict.overflow = true;
      follow_ruling(ruling, verdict);
      return verdict;
    }
  }

  if (std::ranges::any_of(verdict.events, is_worth_a_retry)) {
    if (attempt.can_retry && !dropped && retried.empty() && !job.only_watches()) {
      std::ranges::copy_if(verdict.events, std::back_inserter(first_attempt_), is_worth_a_retry);
      verdict = blank_verdict(position.batch);
      verdict.retry = true;
      return verdict;
    }
    retried.clear();
  }

  // A slow rise waits for a batch that is not refused for reasons of its own.
  bool batch_is_to_blame = true;
  if (verdict.applied && !is_announced && options_.enabled) {
    if (auto rise = find_slow_rise(scores)) {
      std::erase_if(troubles, is_drift_of_loss);
      troubles.insert(troubles.begin(), std::move(*rise));
      policy_.decide(verdict, troubles, job.history());
      batch_is_to_blame = verdict.applied;
    }
  }
  follow_ruling(ruling, verdict);
  if (verdict.applied) {
    if (auto parameter = job.prepare_gradients(verdict)) {
      add_overflowed_average(job, verdict, troubles, std::move(*parameter));
    }
  }
  retried.insert(retried.end(), ruling.transient.begin(), ruling.transient.end());
  if (options_.recover && !retried.empty() && !verdict.cause) verdict.cause = Cause::hardware;
  for (Event& event : retried) {
    event.transient = true;
    event.action = Action::observe;
    event.remedy.clear();
    verdict.events.push_back(std::move(event));
  }
  policy_.settle(verdict, job.history());
  for (Event& event : verdict.events) event.cause = verdict.cause;
  if (verdict.applied) {
    learn_applied(job, scores, troubles, is_announced);
  } else {
    refuse(job, position, verdict, scores, batch_is_to_blame, ruling);
  }
  return verdict;
}

void Sequence::add_overflowed_average(const Job& job, Verdict& verdict,
                                      std::vector<Trouble>& troubles, std::string parameter) const {
  troubles.push_back({.event = {.kind = EventKind::non_finite,
                                .signal = std::string(grad_norm_name),
                                .batch = verdict.batch,
                                .since_batch = verdict.batch,
                                .value = std::numeric_limits<double>::infinity(),
                                .expected = not_measured,
                                .limit = not_measured,
                                .ranks = all_ranks(ranks_),
                                .parameters = std::move(parameter),
                                .origin = "an overflow in the sum over the ranks"}});
  policy_.decide(verdict, troubles, job.history());
  if (!verdict.applied) return;
  // Zeroing would drop exactly the largest elements.
  verdict.action = verdict.events.back().action = Action::skip;
  verdict.applied = false;
}

void Sequence::learn_applied(Job& job, const BatchScores& scores, std::span<const Trouble> troubles,
                             bool is_announced) {
  if (!options_.enabled) return;
  if (is_announced) {
    for (Experience& each : experience_) each.start_again();
  }
  for (RankDetectors& rank : job.detectors()) {
    if (is_announced) rank.start_again();
    rank.learn();
  }
  std::vector<FlaggedValue> flagged;
  if (!scores.reports.empty() && !is_announced) flagged = flagged_values(scores);
  for (std::size_t signal = 0; signal < signals_.size(); ++signal) {
    const MeanScore& mean = scores.means[signal];
    const bool is_planned = std::ranges::any_of(troubles, [&](const Trouble& each) {
      return each.is_planned && each.event.signal == signals_[signal].name;
    });
    if (is_planned && mean.value) experience_[signal].accept_as_planned(*mean.value);
    experience_[signal].learn(scores.batch, mean, flagged, true);
  }
}

void Sequence::learn_refused(std::span<RankDetectors> ranks, const SkipLine& line) {
  if (!options_.enabled) return;
  std::vector<MeanScore> means(signals_.size());
  for (const FlaggedValue& flag : line.flags) {
    const auto signal = ranks.front().find(flag.signal);
    if (signal && !flag.rank) means[*signal] = ranks.front().score_mean(*signal, flag.value);
  }
  for (RankDetectors& rank : ranks) rank.learn(line);
  for (std::size_t signal = 0; signal < signals_.size(); ++signal) {
    experience_[signal].learn(line.event.batch, means[signal], line.flags, false);
  }
}

void Sequence::pass_over(std::span<RankDetectors> ranks, const SkipLine& line) {
  if (line.event.action == Action::skip) policy_.count_skip(line.event.batch);
  learn_refused(ranks, line);
}

void Sequence::pass_over(const RollbackLine& line) {
  const auto signal = std::ranges::find(signals_, line.event.signal, &Signal::name);
  if (!options_.enabled || signal == signals_.end() || line.event.kind == EventKind::non_finite)
    return;
  experience_[signal - signals_.begin()].recall_level(line.event.expected);
}

void Sequence::refuse(Job& job, const Position& position, const Verdict& verdict,
                      const BatchScores& scores, bool batch_is_to_blame, const Ruling& ruling) {
  const Event& cause = detail::deciding_event(verdict);
  SkipLine skip{cause, position.epoch, position.batch_in_epoch, ranks_, flagged_values(scores)};
  if (job.only_watches()) {
    if (!batch_is_to_blame) experience_[loss_signal].accept_rise();
    learn_refused(job.detectors(), skip);
    return;
  }
  if (verdict.rollback) {
    const ExclusionLine line = RollbackLine{*verdict.rollback, cause};
    job.record({&line, 1});
    learn_refused(job.detectors(), skip);
    return;
  }
  // Excluding this batch would not help, and would let each restart run further into the trouble.
  const Exclusions& exclusions = job.history().exclusions;
  const bool gave_up = verdict.action == Action::raise && !verdict.reason.empty();
  if (!batch_is_to_blame || cause.signal == weights_name) return;
  if (gave_up && policy_.is_over_budget(position.batch))
    return learn_refused(job.detectors(), skip);
  const bool is_lasting = cause.kind == EventKind::level_shift || cause.kind == EventKind::drift;
  if (gave_up && (is_lasting || exclusions.last_rollback() != nullptr)) return;

  skip.keeps_generators = ruling.may_have_drawn_data && may_be_drawn_again(skip, exclusions) &&
                          ruling.may_have_drawn_data();
  std::vector<ExclusionLine> lines{skip};
  if (cause.action == Action::raise) {
    const std::int64_t first = look_back(exclusions, position.batch, options_.lookback);
    if (first < position.batch) {
      lines.emplace_back(ExcludeLine{{first, position.batch - 1},
                                     fmt::format("lookback from batch {}", position.batch)});
    }
  }
  job.record(lines);
  learn_refused(job.detectors(), skip);
}

void Sequence::save(Json& state) const {
  state["skips"] = policy_.save();
  for (std::size_t signal = 0; signal < signals_.size(); ++signal) {
    state["experience"][signals_[signal].name] = experience_[signal].save();
  }
}

void Sequence::load(const Fields& state, const std::function<void()>& load_others) {
  Policy policy(options_);
  policy.load(state.object("skips"));
  std::vector<Experience> experience(signals_.begin(), signals_.end());
  for (std::size_t signal = 0; signal < signals_.size() && state.has("experience"); ++signal) {
    const Fields saved = state.object("experience");
    const std::string& name = signals_[signal].name;
    if (saved.has(name)) experience[signal].load(saved.object(name));
  }
  load_others();
  policy_ = std::move(policy);
  std::ranges::move(experience, experience_.begin());
  forget_retry();
}

}  // namespace spikeguard
