#include "guard/scoreboard.hpp"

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

std::optional<double> Scoreboard::Observed::value() const {
  if (non_finite || weight == 0) return non_finite;
  return weighted_sum / weight;
}

Scoreboard::Scoreboard(const std::vector<Signal>& signals, int rank, int ranks, bool judging)
    : rank_(rank), ranks_(ranks), judging_(judging), means_(signals.size()) {
  for (const Signal& signal : signals) {
    lanes_.push_back({signal.options.detector, SignalScorer(signal.options.detector, ranks), {}});
    readings_.push_back({.signal = signal.name});
  }
}

std::optional<std::size_t> Scoreboard::find(std::string_view name) const {
  for (std::size_t signal = 0; signal < readings_.size(); ++signal) {
    if (readings_[signal].signal == name) return signal;
  }
  return std::nullopt;
}

void Scoreboard::observe(std::size_t signal, double value, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw InputError(fmt::format("the weight of {} is {}, but must be finite and at least 0",
                                 readings_[signal].signal, weight));
  }
  Observed& observed = lanes_[signal].observed;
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

bool Scoreboard::is_weightless(std::size_t signal) const {
  const Observed& observed = lanes_[signal].observed;
  return observed.count > 0 && !observed.value();
}

Judgement Scoreboard::judge_own(std::size_t signal, double value) const {
  if (!judging_) return {};
  Judgement judgement = lanes_[signal].scorer.judge_own(value);
  if (signal == grad_norm_signal && !std::isfinite(value)) judgement.event = EventKind::non_finite;
  return judgement;
}

void Scoreboard::vote(Ballot& ballot) {
  flags_.clear();
  for (std::size_t signal = 0; signal < lanes_.size(); ++signal) {
    const Observed& observed = lanes_[signal].observed;
    const auto value = observed.value();
    clear_reading(readings_[signal]);
    readings_[signal].own_value = value;
    if (!value) continue;

    const Judgement judgement = judge_own(signal, *value);
    if (judging_ && lanes_[signal].options.rule == Rule::lightning) {
      show_judgement(judgement, readings_[signal]);
    }
    if (std::isfinite(*value)) ballot.add(signal, *value, observed.weight);
    if (judgement.event || !std::isfinite(*value)) {
      flags_.push_back({signal, *value, judgement, std::nullopt});
      if (observed.non_finite && observed.count > 1) {
        flags_.back().micro_batch = observed.non_finite_at;
      }
    }
  }
  if (!flags_.empty()) ballot.raise_hand();
}

bool Scoreboard::count(const Ballot& ballot) {
  bool any_event = false;
  for (std::size_t signal = 0; signal < lanes_.size(); ++signal) {
    auto mean = ballot.mean(signal);
    if (signal == grad_norm_signal) {
      if (const auto averaged = ballot.averaged_norm()) {
        mean = std::hypot(mean.value_or(0), *averaged);
      }
    }
    set_mean(signal, mean);
    any_event = any_event || means_[signal].judgement.event;
  }
  return any_event;
}

void Scoreboard::set_mean(std::size_t signal, std::optional<double> mean) {
  means_[signal] = {mean, {}};
  readings_[signal].value = mean;
  if (!mean || !judging_ || lanes_[signal].options.rule == Rule::lightning) return;
  means_[signal].judgement = lanes_[signal].scorer.judge_mean(*mean);
  show_judgement(means_[signal].judgement, readings_[signal]);
}

void Scoreboard::hear(std::span<const Testimony> testimonies) {
  for (const Testimony& testimony : testimonies) {
    for (const Flag& flag : testimony.flags) {
      if (std::isfinite(flag.value)) continue;
      lanes_[flag.signal].observed.non_finite_anywhere = true;
      // A log that showed the mean of the other ranks would hide it.
      readings_[flag.signal].value = flag.value;
      // The norm of the elements that stayed finite says nothing.
      if (flag.signal == grad_norm_signal) means_[flag.signal] = {};
    }
  }
}

void Scoreboard::learn() {
  if (!judging_) return;
  for (std::size_t signal = 0; signal < lanes_.size(); ++signal) {
    Lane& lane = lanes_[signal];
    auto own = lane.observed.value();
    // Under Lightning's rule, one rank's non-finite value keeps all ranks from learning.
    if (lane.observed.non_finite_anywhere && lane.options.rule == Rule::lightning &&
        !lane.options.finite_only) {
      own = std::numeric_limits<double>::quiet_NaN();
    }
    if (own || means_[signal].value) lane.scorer.learn(own, means_[signal].value);
  }
}

bool Scoreboard::is_mine(const SkipLine& line, const FlaggedValue& flag) const {
  return flag.rank == rank_ && line.rank_count == ranks_;
}

void Scoreboard::learn(const SkipLine& line) {
  if (!judging_) return;
  for (std::size_t signal = 0; signal < lanes_.size(); ++signal) {
    SignalScorer& scorer = lanes_[signal].scorer;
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

void Scoreboard::recall(const SkipLine* line) {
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

void Scoreboard::forget() {
  for (Lane& lane : lanes_) lane.observed = {};
  flags_.clear();
}

Json Scoreboard::save() const {
  Json state = Json::object();
  for (std::size_t signal = 0; signal < lanes_.size(); ++signal) {
    state[readings_[signal].signal] = lanes_[signal].scorer.save();
  }
  return state;
}

void Scoreboard::load(const Fields& state, bool with_own) {
  std::vector<Lane> lanes;
  for (std::size_t signal = 0; signal < lanes_.size(); ++signal) {
    const DetectorOptions& options = lanes_[signal].options;
    lanes.push_back({options, SignalScorer(options, ranks_), {}});
    const std::string& name = readings_[signal].signal;
    if (state.has(name)) lanes.back().scorer.load(state.at(name), with_own);
  }
  lanes_ = std::move(lanes);
}

}  // namespace spikeguard
