#include "guard/recovery.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "guard/guard_internals.hpp"

namespace spikeguard {
namespace {

using Kind = RecoveryLine::Kind;
using Remedy = Diagnosis::Remedy;

// Passes for experiments on finite spikes, so that a healthy run with many of them stays cheap.
constexpr double most_credit = 6;
constexpr double credit_per_step = 0.005;
// One batch may have a fault of the hardware, then broken samples, then something else.
constexpr int most_rounds = 3;
// How far broken samples lie above the others of their batch.
constexpr double least_contrast = 100;
constexpr double cost_of_an_inquiry = 2;
constexpr int refusals_that_blame_the_state = 3;

std::vector<double> all_losses(const Trials& trials) {
  std::vector<double> all;
  for (const detail::Losses& part : trials.pass().losses)
    all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace

Recovery::Recovery(detail::GuardedRun& run, Communicator& communicator, detail::Adapter& adapter,
                   const RestorePoints& points, Check check, std::function<void()> tally)
    : run_(run),
      guard_(run.guard()),
      communicator_(communicator),
      adapter_(adapter),
      check_(std::move(check)),
      tally_(std::move(tally)),
      progress_(*GuardInternals::progress(guard_)),
      review_(guard_, communicator, adapter, points, experiments_),
      credit_(most_credit) {}

const Exclusions& Recovery::record() const { return GuardInternals::record(guard_).exclusions(); }

void Recovery::tell(const std::string& text) const { run_.tell(text); }

// On another count of ranks the places mean nothing, so the samples are sought again.
Plan Recovery::plan_on_record(Trials& trials, Ruling& ruling) {
  detail::BatchRunner& batch = trials.batch();
  const RecoveryLine* line = record().recovery_at(Kind::samples, guard_.position().batch);
  bool is_thinned = line != nullptr && line->rank_count == communicator_.size();
  if (is_thinned && !trials.holds_the_samples_of(*line)) {
    review_.part_from_record("the batch does not hold the samples that the record drops from it");
    is_thinned = false;
  }
  if (is_thinned) {
    ruling.cause = Cause::samples;
    ruling.dropped_samples = std::ssize(line->samples);
  }
  Plan plan;
  run_.or_fail_together([&] {
    const bool is_local = adapter_.gradients().has(Placement::local);
    plan = is_thinned ? thinned_batch(batch, *line, communicator_.rank(), !is_local)
                      : whole_batch(batch);
  });
  return plan;
}

double Recovery::own_limit(const Trials& trials) const {
  return progress_.samples.limit(all_losses(trials));
}

double Recovery::gross_loss() const {
  const double start = progress_.start();
  if (!guard_.options().recovery.signal.empty()) return std::numeric_limits<double>::infinity();
  return std::max(start + (100 * std::max(1.0, std::abs(start))), 2 * borne_loss_);
}

bool Recovery::foresee(detail::Forecast& forecast) const {
  // Halved, since a mean may round past its largest term.
  const double sound =
      std::fmin(Suspects::surely_sound(progress_.samples.least_limit()), gross_loss() / 2);
  forecast.sample = {-sound, sound};
  forecast.may_pass = forecast.may_pass && review_.only_learns();
  return !doubts_a_rank_;
}

Verdict Recovery::check(Trials& trials, Ruling ruling, bool asks) {
  if (asks) {
    ruling.asks = Ruling::Asks::about_any_trouble;
    ruling.has_suspects = doubts_a_rank_ || trials.own_loss() > gross_loss() ||
                          !Suspects(trials, own_limit(trials)).empty();
  }
  return check_(trials.pass().observations, trials.pass().origin, ruling);
}

Verdict Recovery::judge(detail::BatchRunner& batch, bool may_probe) {
  Ruling ruling{.is_probed = true};
  Trials trials(run_, communicator_, adapter_, batch, experiments_);
  trials.train(plan_on_record(trials, ruling), false, tally_);
  std::optional<RecoveryLine> thinning;
  Event broken;
  Verdict verdict = check(trials, ruling, true);
  for (int round = 1; verdict.retry; ++round) {
    if (auto back = return_for_weights()) return *back;
    Diagnosis diagnosis = experiment(trials, ruling, may_probe);
    if (diagnosis.remedy == Remedy::go_back) {
      const double limit = trials.largest_over_ranks(own_limit(trials));
      return review_.after_sudden_damage(diagnosis.event, diagnosis.reason, &trials, limit);
    }
    if (diagnosis.remedy == Remedy::drop_samples && drop(trials, diagnosis, thinning)) {
      ruling.dropped_samples = std::ssize(diagnosis.samples);
      broken = diagnosis.event;
    } else if (diagnosis.remedy == Remedy::train_again) {
      ruling.transient.push_back(diagnosis.event);
      trials.train(trials.plan());
    } else if (diagnosis.remedy == Remedy::skip) {
      const bool probes = may_probe && diagnosis.event.kind == EventKind::non_finite;
      if (probes || trials.has_lost_the_pass()) trials.train(trials.plan(), probes);
      ruling.refusal = diagnosis.event;
      ruling.dropped_samples = 0;
    } else if (diagnosis.remedy == Remedy::inquire) {
      review_.inquire_at_once();
    }
    if (diagnosis.cause && (!ruling.cause || ruling.refusal)) ruling.cause = diagnosis.cause;
    ruling.reason = diagnosis.reason;
    note_finding(diagnosis);
    const bool is_new_pass =
        diagnosis.remedy == Remedy::train_again || diagnosis.remedy == Remedy::drop_samples;
    verdict = check(trials, ruling, is_new_pass && round < most_rounds);
  }
  if (thinning && (verdict.applied || verdict.overflow)) note_samples(*thinning, broken);
  plan_ = trials.plan();
  if (verdict.applied) progress_.samples.learn(all_losses(trials));
  conclude(verdict, &trials);
  return verdict;
}

Diagnosis Recovery::experiment(Trials& trials, const Ruling& ruling, bool may_probe) {
  const Findings findings = GuardInternals::findings(guard_);
  const auto is_not_finite = [](const Trouble& each) {
    return each.event.kind == EventKind::non_finite;
  };
  if (findings.is_announced && std::ranges::none_of(findings.troubles, is_not_finite)) return {};

  const RecoverySummary spent = review_.summary();
  const auto returns = returns_so_far(record());
  const Diagnosis diagnosis = diagnose(
      trials,
      {.progress = progress_,
       .limit = findings.is_announced ? std::numeric_limits<double>::max() : own_limit(trials),
       .older = review_.oldest_slot(),
       .known = review_.known_batch(),
       .most_spent = spent.budget - spent.redone,
       .credit = credit_,
       .gross_loss = gross_loss(),
       .asks_only_hardware = review_.follows(),
       .has_own_signal = !guard_.options().recovery.signal.empty(),
       .doubts_a_rank = doubts_a_rank_,
       .has_returned_for_it = !returns.empty() &&
                              returns.back()->event.batch == guard_.position().batch &&
                              returns.back()->cap,
       .is_thinned = ruling.dropped_samples > 0,
       .may_probe = may_probe},
      findings.troubles, guard_.position().batch);
  doubts_a_rank_ = diagnosis.remedy == Remedy::skip && diagnosis.cause == Cause::hardware;
  if (diagnosis.remedy == Remedy::train_on || diagnosis.remedy == Remedy::inquire) {
    credit_ = std::max(credit_ - (experiments_ - spent.experiments), 0.0);
    if (diagnosis.cause == Cause::data &&
        trials.mean_over_ranks(trials.own_loss()) > progress_.start()) {
      progress_.put_off(guard_.position().step);
    }
    if (diagnosis.cause != Cause::state) {
      borne_loss_ = std::max(borne_loss_, trials.largest_over_ranks(trials.own_loss()));
    }
  }
  return diagnosis;
}

// Runs the batch without the samples. Where that is not to be, it changes the remedy.
bool Recovery::drop(Trials& trials, Diagnosis& diagnosis, std::optional<RecoveryLine>& line) {
  const RecoveryLine wanted{.kind = Kind::samples,
                            .batch = guard_.position().batch,
                            .samples = diagnosis.samples,
                            .rank_count = communicator_.size(),
                            .kept = diagnosis.kept};
  const bool is_local = trials.has_local_gradients();
  Plan plan = thinned_batch(trials.batch(), wanted, communicator_.rank(), !is_local);
  const auto left_empty = std::ssize(trials.ranks_where(plan.empty()));
  if (left_empty == communicator_.size() || (left_empty > 0 && !is_local)) {
    diagnosis.remedy = Remedy::skip;
    diagnosis.reason = "all samples of a rank are broken";
    return false;
  }
  const double with_them = trials.mean_over_ranks(trials.own_loss());
  trials.train(std::move(plan));
  const double rest = trials.mean_over_ranks(trials.own_loss());
  const double of_them = (with_them - (wanted.kept * rest)) / (1 - wanted.kept);
  if (diagnosis.event.kind == EventKind::non_finite ||
      !(std::abs(of_them) < least_contrast * std::abs(rest))) {
    line = wanted;
    return true;
  }
  trials.train(whole_batch(trials.batch()));
  diagnosis = {Remedy::train_on, Cause::data, diagnosis.event,
               "the rest of the batch is high too, so this is hard data"};
  return false;
}

std::optional<Verdict> Recovery::return_for_weights() {
  const std::vector<Trouble>& troubles = GuardInternals::findings(guard_).troubles;
  if (troubles.empty() || troubles.front().event.signal != weights_name) return std::nullopt;
  return review_.after_sudden_damage(troubles.front().event, "no batch can mend that", nullptr, 0);
}

Verdict Recovery::judge_untried(const std::function<Verdict(const Ruling&)>& check,
                                detail::BatchRunner* rerun) {
  std::optional<Trials> adopted;
  if (rerun != nullptr)
    adopted.emplace(run_, communicator_, adapter_, *rerun, experiments_).adopt();
  Trials* trials = adopted ? &*adopted : nullptr;
  Verdict verdict = check({.asks = Ruling::Asks::about_weights});
  if (auto back = verdict.retry ? return_for_weights() : std::nullopt) return *back;
  const bool is_refused =
      verdict.action == Action::skip && !is_dropped(detail::deciding_event(verdict));
  refused_in_a_row_ = is_refused ? refused_in_a_row_ + 1 : 0;
  if (refused_in_a_row_ == refusals_that_blame_the_state) {
    if (auto back = review_.after_refusals(detail::deciding_event(verdict), trials)) {
      back->stop = verdict.stop;
      return *back;
    }
  }
  if (trials != nullptr) inquire_if_it_lasts(verdict);
  conclude(verdict, trials);
  return verdict;
}

// No experiment has told a hard batch from damage, and the next look may come after the run's end.
void Recovery::inquire_if_it_lasts(const Verdict& verdict) {
  const auto is_high = [](const Trouble& each) {
    return each.event.signal == loss_name && each.grade >= Grade::unusual;
  };
  if (!verdict.applied) return;
  const bool is_troubled = std::ranges::any_of(GuardInternals::findings(guard_).troubles, is_high);
  high_in_a_row_ = is_troubled ? high_in_a_row_ + 1 : 0;
  if (high_in_a_row_ != 2 || review_.follows() || credit_ < cost_of_an_inquiry) return;
  credit_ -= cost_of_an_inquiry;
  review_.inquire_at_once();
}

void Recovery::tell_of_no_trials() {
  if (std::exchange(has_told_of_no_trials_, true)) return;
  tell(
      "recover cannot experiment with a batch that is given to step. It still goes back and caps "
      "the rate, but it drops no single samples, finds no finite fault of the hardware, and needs "
      "a return to tell harder data from damage; give the batch to run for those");
}

void Recovery::conclude(Verdict& verdict, Trials* trials) {
  if (!verdict.applied) return review_.note_verdict(verdict);
  credit_ = std::min(credit_ + credit_per_step, most_credit);
  if (const RecoveryLine* line = record().recovery_at(Kind::finding, verdict.batch)) {
    if (!verdict.cause && line->cause != Cause::hardware) verdict.cause = line->cause;
  }
  const auto recurs = [](const Trouble& each) {
    return each.event.kind == EventKind::spike && each.grade < Grade::unusual;
  };
  if (!verdict.cause && std::ranges::any_of(GuardInternals::findings(guard_).troubles, recurs)) {
    verdict.cause = Cause::data;
  }
  review_.review(verdict, trials);
  review_.note_verdict(verdict);
}

// The record

void Recovery::note_finding(const Diagnosis& diagnosis) {
  const std::int64_t batch = guard_.position().batch;
  const bool has_a_line_anyway = diagnosis.remedy == Remedy::drop_samples;
  const RecoveryLine* earlier = record().recovery_at(Kind::finding, batch);
  const bool is_known =
      diagnosis.cause != Cause::hardware && (review_.follows() || earlier != nullptr);
  if (!diagnosis.cause || has_a_line_anyway || is_known) return;
  RecoveryLine finding{.kind = Kind::finding,
                       .batch = batch,
                       .cause = diagnosis.cause,
                       .event = diagnosis.event,
                       .note = diagnosis.reason};
  finding.rank_count = communicator_.size();
  const ExclusionLine line = std::move(finding);
  GuardInternals::record(guard_).append({&line, 1});
}

void Recovery::note_samples(const RecoveryLine& line, Event event) {
  const ExclusionLine stored = line;
  GuardInternals::record(guard_).append({&stored, 1});
  // The verdict has no event, since the rest of the batch was sound.
  event.action = Action::skip;
  event.cause = Cause::samples;
  event.dropped_samples = std::ssize(line.samples);
  event.remedy = "check " + name_samples(line, 4);
  GuardInternals::announcer(guard_).announce(event);
  if (!std::has_single_bit(static_cast<std::uint64_t>(++thinned_batches_))) return;
  tell(describe_dropping(line, thinned_batches_));
}

double Recovery::lr_scale(std::int64_t batch) const {
  const std::optional<double> cap = record().cap_at(batch);
  return cap ? progress_.rates().factor(adapter_.highest_rate(), cap) : 1;
}

void Recovery::learn_rate(std::int64_t batch) {
  progress_.learn_rate(guard_.position().step - 1, adapter_.highest_rate(), lr_scale(batch));
}

void Recovery::note_load(bool is_resume) {
  has_resumed_ = has_resumed_ || is_resume;
  refused_in_a_row_ = high_in_a_row_ = 0;
  review_.forget();
}

RecoverySummary Recovery::summary() const {
  RecoverySummary summary = review_.summary();
  for (const RecoveryLine* line : record().recoveries(Kind::samples, guard_.position().batch)) {
    summary.dropped_samples += std::ssize(line->samples);
  }
  return summary;
}

// A run with other restore points in memory could decide otherwise. So wherever this one was not
// simply healthy from its start, the record says up to where nothing else is to be decided.
void Recovery::finish() {
  const std::int64_t batch = guard_.position().batch;
  const auto is_of_recovery = [](const ExclusionLine& line) {
    return std::holds_alternative<RecoveryLine>(line);
  };
  const bool has_lines = std::ranges::any_of(record().lines(), is_of_recovery);
  if ((has_lines || has_resumed_) && batch > record().covered_until() &&
      detail::may_intervene(guard_.options())) {
    GuardInternals::record(guard_).append_unheard(
        RecoveryLine{.kind = Kind::reached, .batch = batch, .trail = progress_.trail});
  }
  const std::string text = describe(summary());
  // Giving up has said all that there is to say.
  const auto turns = record().steering();
  if (!turns.empty() && turns.back()->cause == Cause::recipe && turns.back()->batch == batch)
    return;
  if (has_lines && std::exchange(told_summary_, text) != text) tell(text);
}

}  // namespace spikeguard
