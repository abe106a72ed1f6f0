#include "decide/rank_detectors.hpp"

#include <cmath>
#include <limits>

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

}  // namespace

std::optional<double> RankDetectors::Observed::value() const {
  if (non_finite || weight == 0) return non_finite;
  return weighted_sum / weight;
}

RankDetectors::RankDetectors(const std::vector<Signal>& signals, int rank, int ranks, bool judging)
    : rank_(rank), ranks_(ranks), judging_(judging), means_(signals.size()) {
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

void RankDetectors::judge_values(StepSums& sums) {
  flags_.clear();
  for (std::size_t signal = 0; signal < watched_.size(); ++signal) {
    const Observed& observed = watched_[signal].observed;
    const auto value = observed.value();
    clear_reading(readings_[signal]);
    readings_[signal].own_value = value;
    if (!value) continue;

    const Judgement judgement = judge_own(signal, *value);
    if (judging_ && watched_[signal].options.rule == Rule::lightning) {
      show_judgement(judgement, readings_[signal]);
    }
    if (std::isfinite(*value)) sums.add(signal, *value, observed.weight);
    if (judgement.event || !std::isfinite(*value)) {
      flags_.push_back({signal, *value, judgement, std::nullopt});
      if (observed.non_finite && observed.count > 1) {
        flags_.back().micro_batch = observed.non_finite_at;
      }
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
    any_event = any_event || means_[signal].judgement.event;
  }
  return any_event;
}

void RankDetectors::set_mean(std::size_t signal, std::optional<double> mean) {
  means_[signal] = {mean, {}};
  readings_[signal].value = mean;
  if (!mean || !judging_ || watched_[signal].options.rule == Rule::lightning) return;
  means_[signal].judgement = watched_[signal].scorer.judge_mean(*mean);
  show_judgement(means_[signal].judgement, readings_[signal]);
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
    if (own || means_[signal].value) each.scorer.learn(own, means_[signal].value);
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
      if (!flag.rank && scorer.judge_mean(flag.value).event) mean = flag.value;
      if (is_mine(line, flag) && scorer.judge_own(flag.value).event) own = flag.value;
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
