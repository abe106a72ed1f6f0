#include "decide/rank_detectors.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include <fmt/format.h>

namespace spikeguard {
namespace {

std::optional<double> if_finite(double value) {
  return std::isfinite(value) ? std::optional(value) : std::nullopt;
}

void show_judgement(const Judgement& judgement, Reading& reading) {
  reading.expected = if_finite(judgement.expected);
  reading.limit = if_finite(judgement.limit);
}

void clear_reading(Reading& reading) {
  reading.value = reading.expected = reading.limit = reading.own_value = std::nullopt;
}

// A batch that is trained on for its loss has a large gradient for the same reason.
Grade beside_loss(Grade gradient, std::optional<Grade> loss) {
  if (gradient == Grade::gross || !loss || *loss >= Grade::unusual) return gradient;
  return std::min(gradient, *loss == Grade::known ? Grade::known : Grade::mild);
}

// The adaptive rule has an event for every value past some point in the worse direction. This finds
// that point to one part in a million, and stays on its quiet side.
template <class IsEvent>
detail::Range quiet_range(Mode mode, IsEvent is_event) {
  const double worse = worse_direction(mode);
  // The bits of a double count up with its size.
  const auto value_at = [&](std::int64_t count) {
    return worse * std::copysign(std::bit_cast<double>(std::abs(count) << 32), double(count));
  };
  std::int64_t loud = std::bit_cast<std::int64_t>(detail::largest_tallied) >> 32;
  std::int64_t quiet = -loud;
  const double best = value_at(quiet);
  if (is_event(best)) return {};
  while (loud - quiet > 1) {
    const std::int64_t middle = std::midpoint(quiet, loud);
    (is_event(value_at(middle)) ? loud : quiet) = middle;
  }
  // One more step in, since a device may round a norm's last bit otherwise.
  const double worst = value_at(quiet - 1);
  return {std::min(best, worst), std::max(best, worst)};
}

}  // namespace

std::optional<double> RankDetectors::Observed::value() const {
  if (non_finite || weight == 0) return non_finite;
  return weighted_sum / weight;
}

RankDetectors::RankDetectors(const std::vector<Signal>& signals,
                             std::span<const Experience> experience, int rank, int ranks,
                             bool judging)
    : experience_(experience),
      rank_(rank),
      ranks_(ranks),
      judging_(judging),
      gradient_action_is_set_(signals[grad_norm_signal].options.on_spike.has_value()),
      means_(signals.size()) {
  for (const Signal& signal : signals) {
    watched_.push_back({signal.options.detector, SignalScorer(signal.options.detector, ranks), {}});
    readings_.push_back({.signal = signal.name});
  }
}

std::optional<std::size_t> RankDetectors::find(std::string_view name) const {
  for (std::size_t signal = 0; signal < readings_.size(); ++signal) {
    if (readings_[signal].signal == name) return signal;
  }
  return std::nullopt;
}

void RankDetectors::observe(std::size_t signal, double value, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw InputError(fmt::format("the weight of {} is {}, but must be finite and at least 0",
                                 readings_[signal].signal, weight));
  }
  Observed& observed = watched_[signal].observed;
  const int micro_batch = observed.count++;
  if (weight == 0) return;
  if (std::isfinite(value)) {
    observed.weighted_sum += value * weight;
    observed.weight += weight;
    return;
  }
  // The first one stands for the batch, unless it would pass and this one would not.
  if (!observed.non_finite ||
      (!judge_own(signal, *observed.non_finite).event && judge_own(signal, value).event)) {
    observed.non_finite = value;
    observed.non_finite_at = micro_batch;
  }
}

bool RankDetectors::is_weightless(std::size_t signal) const {
  const Observed& observed = watched_[signal].observed;
  return observed.count > 0 && !observed.value();
}

Judgement RankDetectors::judge_own(std::size_t signal, double value) const {
  if (!judging_) return {};
  Judgement judgement = watched_[signal].scorer.judge_own(value);
  if (signal == grad_norm_signal && !std::isfinite(value)) judgement.event = EventKind::non_finite;
  return judgement;
}

Grade RankDetectors::grade_own(std::size_t signal, double value, Judgement& judgement) const {
  if (!std::isfinite(value)) return Grade::unusual;
  const Grade grade = experience_[signal].grade_own(value, judgement);
  return follows_loss(signal, judgement) ? beside_loss(grade, watched_[loss_signal].observed.grade)
                                         : grade;
}

bool RankDetectors::follows_loss(std::size_t signal, const Judgement& judgement) const {
  return signal == grad_norm_signal && judgement.event == EventKind::spike &&
         !gradient_action_is_set_;
}

bool RankDetectors::foresee(detail::Forecast& forecast) const {
  if (!judging_ || watched_.size() > detail::most_tallied_signals) return false;
  forecast.signals = watched_.size();
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    const Watched& each = watched_[signal];
    // Under Lightning's rule, the values that pass do not lie together.
    if (each.options.rule != Rule::adaptive || each.observed.count > 0) return false;
    forecast.own[signal] = quiet_range(each.options.mode, [&](double value) {
      return judge_own(signal, value).event.has_value();
    });
    forecast.mean[signal] = quiet_range(each.options.mode, [&](double value) {
      return score_mean(signal, value).judgement.event.has_value();
    });
  }
  return true;
}

void RankDetectors::judge_values(StepSums& sums) {
  flags_.clear();
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    Observed& observed = watched_[signal].observed;
    const auto value = observed.value();
    clear_reading(readings_[signal]);
    readings_[signal].own_value = value;
    if (!value) continue;

    Judgement judgement = judge_own(signal, *value);
    if (judging_ && watched_[signal].options.rule == Rule::lightning) {
      show_judgement(judgement, readings_[signal]);
    }
    if (std::isfinite(*value)) sums.add(signal, *value, observed.weight);
    if (!judgement.event && std::isfinite(*value)) continue;

    const Grade grade = grade_own(signal, *value, judgement);
    observed.grade = grade;
    // Most known values stay on their rank, so that they cost no more than healthy ones.
    const bool is_news = signal != grad_norm_signal || !watched_[loss_signal].observed.grade;
    if (grade == Grade::known && !(is_news && experience_[signal].wants_known_values())) continue;
    flags_.push_back({signal, *value, judgement, std::nullopt, grade});
    if (observed.non_finite && observed.count > 1) {
      flags_.back().micro_batch = observed.non_finite_at;
    }
  }
  if (!flags_.empty()) sums.ask_for_reports();
}

bool RankDetectors::judge_means(const StepSums& sums) {
  bool any_event = false;
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    auto mean = sums.mean(signal);
    if (signal == grad_norm_signal) {
      if (const auto averaged = sums.averaged_norm()) {
        mean = std::hypot(mean.value_or(0), *averaged);
      }
    }
    set_mean(signal, mean);
    any_event = any_event || means_[signal].is_event();
  }
  return any_event;
}

void RankDetectors::set_mean(std::size_t signal, std::optional<double> mean) {
  means_[signal] = {mean, {}};
  readings_[signal].value = mean;
  if (!mean || !judging_ || watched_[signal].options.rule == Rule::lightning) return;
  MeanScore& score = means_[signal] = score_mean(signal, *mean);
  if (follows_loss(signal, score.judgement) && means_[loss_signal].judgement.event) {
    score.grade = beside_loss(score.grade, means_[loss_signal].grade);
  }
  show_judgement(score.judgement, readings_[signal]);
}

MeanScore RankDetectors::score_mean(std::size_t signal, double mean) const {
  const Judgement judgement = watched_[signal].scorer.judge_mean(mean);
  if (!std::isfinite(mean)) return {mean, judgement};
  return experience_[signal].grade_mean(mean, judgement);
}

void RankDetectors::read_reports(std::span<const RankReport> reports) {
  for (const RankReport& report : reports) {
    for (const Flag& flag : report.flags) {
      if (std::isfinite(flag.value)) continue;
      watched_[flag.signal].observed.non_finite_anywhere = true;
      // A log that showed the mean of the other ranks would hide it.
      readings_[flag.signal].value = flag.value;
      // The norm of the elements that stayed finite says nothing.
      if (flag.signal == grad_norm_signal) means_[flag.signal] = {};
    }
  }
}

bool RankDetectors::has_recurring_value() const {
  const auto recurs = [](std::optional<Grade> grade) {
    return grade == Grade::known || grade == Grade::recurring;
  };
  return std::ranges::any_of(means_, recurs, &MeanScore::grade) ||
         std::ranges::any_of(watched_,
                             [&](const Watched& each) { return recurs(each.observed.grade); });
}

void RankDetectors::start_again() {
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    watched_[signal].scorer.start_again();
    watched_[signal].observed.grade.reset();
    means_[signal] = {means_[signal].value, {.expected = std::numeric_limits<double>::quiet_NaN()}};
  }
}

void RankDetectors::learn() {
  if (!judging_) return;
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    Watched& each = watched_[signal];
    auto own = each.observed.value();
    // Under Lightning's rule, one rank's non-finite value keeps all ranks from learning.
    if (each.observed.non_finite_anywhere && each.options.rule == Rule::lightning &&
        !each.options.finite_only) {
      own = std::numeric_limits<double>::quiet_NaN();
    }
    if (each.observed.grade == Grade::gross) own.reset();
    const MeanScore& score = means_[signal];
    const auto mean = experience_[signal].teaches_detector(score) ? score.value : std::nullopt;
    if (own || mean) each.scorer.learn(own, mean);
  }
}

bool RankDetectors::is_mine(const SkipLine& line, const FlaggedValue& flag) const {
  return flag.rank == rank_ && line.rank_count == ranks_;
}

void RankDetectors::learn(const SkipLine& line) {
  if (!judging_) return;
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    SignalScorer& scorer = watched_[signal].scorer;
    std::optional<double> own;
    std::optional<double> mean;
    for (const FlaggedValue& flag : line.flags) {
      if (flag.signal != readings_[signal].signal) continue;
      if (!flag.rank) {
        const MeanScore score = score_mean(signal, flag.value);
        if (score.judgement.event && experience_[signal].teaches_detector(score)) mean = flag.value;
      } else if (is_mine(line, flag)) {
        Judgement judgement = scorer.judge_own(flag.value);
        if (judgement.event && grade_own(signal, flag.value, judgement) != Grade::gross) {
          own = flag.value;
        }
      }
    }
    if (own || mean) scorer.learn(own, mean);
  }
}

void RankDetectors::recall(const SkipLine* line) {
  for (Reading& reading : readings_) clear_reading(reading);
  if (line == nullptr) return;
  for (const FlaggedValue& flag : line->flags) {
    const auto signal = find(flag.signal);
    if (!signal) continue;
    if (!flag.rank) set_mean(*signal, flag.value);
    if (!std::isfinite(flag.value)) readings_[*signal].value = flag.value;
    if (is_mine(*line, flag)) readings_[*signal].own_value = flag.value;
  }
}

void RankDetectors::forget() {
  for (Watched& each : watched_) each.observed = {};
  flags_.clear();
}

Json RankDetectors::save() const {
  Json state = Json::object();
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    state[readings_[signal].signal] = watched_[signal].scorer.save();
  }
  return state;
}

void RankDetectors::load(const Fields& state, bool with_own) {
  std::vector<Watched> watched;
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    const DetectorOptions& options = watched_[signal].options;
    watched.push_back({options, SignalScorer(options, ranks_), {}});
    const std::string& name = readings_[signal].signal;
    if (state.has(name)) watched.back().scorer.load(state.at(name), with_own);
  }
  watched_ = std::move(watched);
}

}  // namespace spikeguard
