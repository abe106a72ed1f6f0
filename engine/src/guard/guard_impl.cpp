#include "guard/guard_impl.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "recovery/saved_state.hpp"

namespace spikeguard {
namespace {

GuardOptions agreed_options(Communicator& communicator, GuardOptions options) {
  detail::on_every_rank(communicator, [&] { validate(options); });
  Json json = options_to_json(options);
  json["data_order"] = data_order_json(options.data_order);
  json["enabled"] = options.enabled;
  json["watch"] = options.watch;
  json["recover"] = options.recover;
  json["recovery"] = {{"budget", options.recovery.budget},
                      {"max_attempts", options.recovery.max_attempts},
                      {"signal", options.recovery.signal}};
  detail::require_same_options(communicator, dump_json(json));
  return options;
}

// A run that left these lines aside would end otherwise than the one on record, and say nothing.
void require_no_recovery(const Exclusions& exclusions) {
  const auto has_cap = [](const RecoveryLine* line) { return line->cap.has_value(); };
  if (exclusions.recoveries(RecoveryLine::Kind::samples).empty() &&
      std::ranges::none_of(exclusions.recoveries(RecoveryLine::Kind::go_back), has_cap) &&
      std::ranges::none_of(exclusions.recoveries(RecoveryLine::Kind::cap), has_cap)) {
    return;
  }
  throw InputError(
      "the excluded-batches file drops samples or caps the learning rate, and only a run with the "
      "option recover can follow that; set it, or use another directory");
}

// However a check ends, its values must not leak into the next one.
class ForgetOnExit {
 public:
  explicit ForgetOnExit(RankDetectors& detectors) : detectors_(detectors) {}
  ForgetOnExit(const ForgetOnExit&) = delete;
  ForgetOnExit& operator=(const ForgetOnExit&) = delete;
  ~ForgetOnExit() { detectors_.forget(); }

 private:
  RankDetectors& detectors_;
};

}  // namespace

Guard::Impl::Impl(Communicator& given_communicator, GuardOptions given_options, Files& files)
    : communicator(given_communicator),
      options(agreed_options(communicator, std::move(given_options))),
      sequence(options, communicator.size()),
      exchange(communicator, sequence.signals().size()),
      own(sequence.signals(), sequence.experience(), communicator.rank(), communicator.size(),
          options.enabled),
      announcer(communicator, options),
      record_(communicator, options, files),
      narrator_(communicator.size(), options.watch) {
  for (const ExclusionLine& line : exclusions().lines()) {
    if (const auto* skip = std::get_if<SkipLine>(&line)) narrator_.remember(skip->event);
    const auto* finding = std::get_if<RecoveryLine>(&line);
    if (finding != nullptr && finding->cause == Cause::hardware) narrator_.remember(finding->event);
  }
  if (options.recover) progress.emplace();
  if (!options.recover) require_no_recovery(exclusions());
}

std::optional<detail::Forecast> Guard::Impl::foresee(const Gradients& gradients) {
  if (doubts_weights || announces_change || drop_reason || record_.takeover() ||
      exclusions().contains(position.batch) ||
      retraces_spoilt_state(exclusions(), position.batch)) {
    return std::nullopt;
  }
  detail::Forecast forecast{.ranks = communicator.size(),
                            .sample = {-detail::largest_tallied, detail::largest_tallied}};
  if (!own.foresee(forecast) || !exchange.foresee(position.batch, forecast)) return std::nullopt;
  if (options.max_grad_norm) forecast.max_norm = *options.max_grad_norm;
  const bool is_yet_to_average = communicator.size() > 1 && gradients.has(Placement::local);
  forecast.may_pass = !is_yet_to_average && !sequence.experience()[loss_signal].rise();
  return forecast;
}

void Guard::Impl::take_tally(const detail::Tally& tally) {
  exchange.take_tally(tally);
  is_clipped_ = tally.has_passed;
}

Verdict Guard::Impl::check(const Attempt& attempt, const Ruling& ruling) {
  const ForgetOnExit forget(own);
  if (exclusions().contains(position.batch)) return pass_over();
  const Gathered gathered = agree(attempt, ruling.has_suspects);
  if (gathered.stop == Stop::uneven_data) return end_unevenly(gathered);

  Verdict verdict = sequence.decide(*this, position, gathered.reports, attempt, ruling);
  if (verdict.retry) {
    if (gathered.stop == Stop::requested) exchange.request_stop();
    return verdict;
  }
  if (verdict.applied) announces_change = false;
  for (const std::string& line : narrator_.lines_for(verdict)) tell(line);
  if (only_watches() && std::ranges::none_of(verdict.events, is_dropped))
    let_pass(verdict, attempt);
  if (verdict.applied) {
    // A policy that is rewarded alike for all its answers has none either, for a while.
    has_had_gradient_ = has_had_gradient_ || verdict.grad_norm > 0;
    if (verdict.grad_norm == 0 && !has_had_gradient_ && verdict.events.empty() &&
        ++steps_without_gradient_ == 10 && options.enabled) {
      tell("10 steps had no gradient at all; does backward reach the optimizer's parameters?");
    }
    // An optimizer can turn an element that was set to 0 into 0/0.
    doubts_weights = verdict.action == Action::zero;
  }
  advance(verdict, gathered);
  // `recover` may yet turn the verdict into a return.
  if (!options.recover) announcer.announce(verdict);
  if (verdict.action == Action::raise) throw TrainingSpikeException(std::move(verdict));
  return verdict;
}

// Under `watch`, or with the guard off, makes the verdict and the gradients those of an unguarded
// run.
void Guard::Impl::let_pass(Verdict& verdict, const Attempt& attempt) {
  // A loss scaler drops such a batch by itself.
  const bool overflows =
      attempt.scaler_can_back_off && own.is_non_finite_anywhere(grad_norm_signal);
  verdict.overflow = verdict.overflow || overflows;
  verdict.applied = !verdict.overflow;
  verdict.action = Action::observe;
  verdict.rollback.reset();
  verdict.reason.clear();
  for (Event& event : verdict.events) {
    if (event.action != Action::observe) event.remedy = what_is_done(event.action, true);
    event.action = Action::observe;
  }
  if (verdict.applied) gradients_->prepare(verdict, own, exchange.sums());
}

// Scores this rank's values, then the means of all ranks. Gathers reports only if there is cause.
Gathered Guard::Impl::agree(const Attempt& attempt, bool has_suspects) {
  StepSums& sums = exchange.begin(Call::check, position.batch);
  GradientCheck& gradients = gradients_.emplace(attempt.gradients, options, communicator.size(),
                                                std::exchange(is_clipped_, false));
  gradients.measure(own, sums, attempt.scaler_can_back_off);
  own.judge_values(sums);
  const auto is_not_finite = [](const Flag& flag) { return !std::isfinite(flag.value); };
  std::optional<std::string> bad_weight;
  if (std::exchange(doubts_weights, false) || retraces_spoilt_state(exclusions(), position.batch) ||
      std::ranges::any_of(own.flags(), is_not_finite)) {
    bad_weight = scan_state && options.enabled ? scan_state() : gradients.non_finite_weight();
  }
  const bool has_news = bad_weight || announces_change || has_suspects || drop_reason;
  if (has_news) sums.ask_for_reports();

  const bool mean_flagged = exchange.all_reduce() && own.judge_means(sums);
  if (!mean_flagged && !exchange.needs_reports()) return {};

  const auto is_spike = [](const auto& each) {
    return each.judgement.event == EventKind::spike && each.grade != Grade::known;
  };
  const bool spike = std::ranges::any_of(own.flags(), is_spike) ||
                     (mean_flagged && std::ranges::any_of(own.means(), is_spike));
  std::optional<RankReport> mine;
  if (mean_flagged || has_news || !own.flags().empty()) {
    mine = {.announces_change = announces_change,
            .has_suspects = has_suspects,
            .drop_reason = std::exchange(drop_reason, std::nullopt),
            .flags = own.flags(),
            .origin = attempt.origin,
            .non_finite_weight = bad_weight};
    gradients.add_names(*mine, spike);
  }
  Gathered gathered = exchange.gather(std::move(mine));
  own.read_reports(gathered.reports);
  return gathered;
}

void Guard::Impl::advance(Verdict& verdict, const Gathered& gathered) {
  if (verdict.applied) {
    verdict.lr_scale = exclusions().lr_scale(position.batch);
    ++position.step;
  }
  ++position.batch;
  ++position.batch_in_epoch;
  verdict.stop = gathered.stop;
  if (gathered.stop != Stop::requested) return;
  sum_up();
  const std::string asked = fmt::format("{} asked to stop", name_ranks(gathered.stopping_ranks));
  tell(asked);
  if (verdict.reason.empty()) verdict.reason = asked;
}

Verdict Guard::Impl::pass_over() {
  const ForgetOnExit forget(own);
  drop_reason.reset();
  const std::int64_t batch = position.batch;
  if (!exclusions().contains(batch)) {
    throw InputError(fmt::format("batch {} is not excluded, so it cannot be passed over", batch));
  }
  const Gathered gathered = exchange.meet(Call::pass_over, batch);
  if (gathered.stop == Stop::uneven_data) return end_unevenly(gathered);

  const SkipLine* line = exclusions().skip_at(batch);
  own.recall(line);
  if (line != nullptr) sequence.pass_over(detectors(), *line);
  if (!exclusions().contains(batch + 1) || exclusions().skip_at(batch + 1) != nullptr) {
    for (const RollbackLine* rollback : exclusions().rollbacks()) {
      if (rollback->rollback.excluded.last == batch) sequence.pass_over(*rollback);
    }
  }
  const bool begins_range = batch == 0 || !exclusions().contains(batch - 1);
  if (begins_range && !narrator_.has_told_of_excluding(batch)) {
    tell(exclusions().contains(batch + 1)
             ? fmt::format("leaving out the excluded batches from batch {} on", batch)
             : fmt::format("leaving out batch {}, which is excluded", batch));
  }
  Verdict verdict = blank_verdict(position.batch);
  verdict.excluded = true;
  advance(verdict, gathered);
  return verdict;
}

Verdict Guard::Impl::end_of_data() {
  const Gathered gathered = exchange.meet(Call::end_of_data, position.batch);
  if (gathered.stop == Stop::uneven_data) return end_unevenly(gathered);
  Verdict verdict = blank_verdict(position.batch);
  verdict.stop = Stop::end_of_data;
  verdict.reason = fmt::format("the data ended after {} batches", position.batch_in_epoch);
  end_epoch();
  return verdict;
}

Verdict Guard::Impl::end_unevenly(const Gathered& gathered) {
  Verdict verdict = blank_verdict(position.batch);
  verdict.stop = Stop::uneven_data;
  verdict.reason = fmt::format(
      "{} ran out of data after {} batches of epoch {}, while other ranks had more; all stop there",
      name_ranks(gathered.stopping_ranks), position.batch_in_epoch, position.epoch);
  tell(verdict.reason);
  end_epoch();
  return verdict;
}

}  // namespace spikeguard
