#include "detector/adaptive_rule.hpp"

#include <cmath>
#include <limits>

#include "detector/detector_options.hpp"
#include "detector/saved_fields.hpp"

namespace spikeguard {
namespace {

constexpr std::size_t trend_length = 32;
constexpr double largest_value = 1e150;
constexpr double no_limit = std::numeric_limits<double>::infinity();

}  // namespace

AdaptiveRule::AdaptiveRule(const DetectorOptions& options, int ranks)
    : options_(options), widening_(std::pow(ranks, 0.2)), errors_(options.window) {
  recent_.reserve(trend_length);
  forecast();
}

void AdaptiveRule::forecast() {
  const auto count = static_cast<Eigen::Index>(recent_.size());
  if (count == 0) {
    expected_ = std::numeric_limits<double>::quiet_NaN();
    return;
  }
  const Eigen::Map<const Eigen::ArrayXd> values(recent_.data(), count);
  const double half = static_cast<double>(count - 1) / 2;
  const auto places = Eigen::ArrayXd::LinSpaced(count, -half, half);
  const double slope = count > 1 ? (values * places).sum() / places.square().sum() : 0;
  expected_ = (values * 1.0).mean() + std::min(slope, 0.0) * (half + 1);
  const Errors errors = errors_.summary();
  const double size = std::max(errors_.size(), 1);
  const double share = std::max(0.04, 16 / (size * size) / 2);
  spread_ = widening_ * std::max({std::sqrt(errors.squares / size), errors.second / 4,
                                  share * std::abs(expected_) / 6});
}

double AdaptiveRule::smoothed(double value) const { return average_ + 0.2 * (value - average_); }

Judgement AdaptiveRule::judge(double value) const {
  const double worse = worse_direction(options_.mode);
  const bool ready = seen_ >= std::max(options_.warmup, 3);
  const double tolerance =
      std::max(options_.atol.value_or(0), options_.rtol.value_or(0) * std::abs(expected_));
  const double margin = ready ? std::max(options_.threshold * spread_, tolerance) : no_limit;
  Judgement judgement{.expected = worse * expected_,
                      .limit = worse * (ready ? expected_ + margin : no_limit)};
  if (!std::isfinite(value)) {
    if (options_.finite_only) {
      judgement.event = EventKind::non_finite;
    } else if (worse * value > 0) {
      judgement.event = EventKind::spike;
    }
    return judgement;
  }
  if (!ready) return judgement;
  const double error = worse * value - expected_;
  const double rise = (smoothed(worse * value) - lowest_) / 0.6;
  if (std::max(error, rise) > 0) judgement.score = std::max(error, rise) / spread_;
  if (error > margin) {
    judgement.event = streak_ >= 3 ? EventKind::level_shift : EventKind::spike;
    if (streak_ >= 3) judgement.age = streak_;
  } else if (rise > margin) {
    judgement.event = EventKind::drift;
    judgement.age = lowest_age_;
  }
  return judgement;
}

void AdaptiveRule::move_to(double value) {
  if (!std::isfinite(value)) return;
  lowest_ = average_ =
      std::clamp(worse_direction(options_.mode) * value, -largest_value, largest_value);
  std::ranges::fill(recent_, average_);
  streak_ = lowest_age_ = 0;
  forecast();
}

Judgement AdaptiveRule::update(double value) {
  const Judgement judgement = judge(value);
  if (!std::isfinite(value)) return judgement;
  const double worse = worse_direction(options_.mode);
  const double taken = std::clamp(worse * value, -largest_value, largest_value);
  if (judgement.event == EventKind::level_shift) {
    move_to(value);
  } else if (judgement.event == EventKind::spike) {
    if (streak_++ == 0) errors_.push(worse * judgement.limit - expected_);
  } else {
    streak_ = 0;
    if (seen_ > 0) errors_.push(taken - expected_);
    if (recent_.size() == trend_length) recent_.erase(recent_.begin());
    recent_.push_back(taken);
    average_ = seen_ > 0 ? smoothed(taken) : taken;
    if (seen_ < 8 || judgement.event || average_ < lowest_ || ++lowest_age_ > 300) {
      lowest_ = average_;
      lowest_age_ = 0;
    }
  }
  ++seen_;
  forecast();
  return judgement;
}

Json AdaptiveRule::save() const {
  return {{"seen", seen_},
          {"streak", streak_},
          {"recent", saved_numbers(recent_)},
          {"errors", saved_numbers(errors_.values())},
          {"phase", errors_.phase()},
          {"average", average_},
          {"lowest", lowest_},
          {"lowest_age", lowest_age_}};
}

void AdaptiveRule::load(const Fields& state) {
  seen_ = read_saved_count(state, "seen");
  streak_ = read_saved_count(state, "streak");
  recent_ = read_saved_numbers(state, "recent", largest_value);
  errors_.assign(read_saved_numbers(state, "errors", no_limit),
                 static_cast<int>(read_saved_count(state, "phase", largest_window)));
  average_ = read_saved_number(state, "average", largest_value);
  lowest_ = read_saved_number(state, "lowest", largest_value);
  lowest_age_ = read_saved_count(state, "lowest_age");
  forecast();
}

}  // namespace spikeguard
