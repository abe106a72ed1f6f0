#include "spikeguard/detail/lightning_rule.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "detector/saved_fields.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {

// A NaN takes a place in the window, but is left out of the mean.
inline LightningRule::Total LightningRule::Total::with(double value) const {
  return std::isnan(value) ? *this : Total{sum + value, count + 1};
}

LightningRule::LightningRule(const DetectorOptions& options) : options_(options) {
  validate(options);
  ring_.resize(options.window);
  tails_.resize(options.window);
}

Judgement LightningRule::judge(double value, std::int64_t index) const {
  const Total tail = is_full_ ? tails_[next_] : Total();
  const int count = tail.count + lap_.count;
  const double mean =
      count > 0 ? (tail.sum + lap_.sum) / count : std::numeric_limits<double>::quiet_NaN();
  const double worse = worse_direction(options_.mode);
  Judgement judgement{.expected = mean, .limit = worse * std::numeric_limits<double>::infinity()};
  if (index < options_.warmup) return judgement;

  const double absolute = std::abs(options_.atol.value_or(0));
  const double relative = options_.rtol ? std::abs(*options_.rtol * mean) : 0;
  if (!options_.atol && !options_.rtol) {
    judgement.limit = last_;
  } else if (std::isfinite(mean)) {
    judgement.limit = worse * std::max(worse * mean + std::max(absolute, relative), worse * last_);
  }

  // Each comparison is written so that a NaN falls on the same side as it does in Lightning.
  const double distance = std::abs(value - mean);
  const bool as_good = worse * (value - last_) <= 0;
  if (options_.finite_only && !std::isfinite(value)) {
    judgement.event = EventKind::non_finite;
  } else if (!as_good && (!options_.atol || distance >= absolute) &&
             (!options_.rtol || distance >= relative)) {
    judgement.event = EventKind::spike;
  }
  if (!as_good && distance > 0) judgement.score = distance / std::abs(mean);
  return judgement;
}

void LightningRule::accept(double value) {
  last_ = ring_[next_] = value;
  lap_ = lap_.with(value);
  if (++next_ < ring_.size()) return;
  for (Total tail; next_ > 0; --next_) tails_[next_ - 1] = tail = tail.with(ring_[next_ - 1]);
  lap_ = {};
  is_full_ = true;
}

Judgement LightningRule::update(double value) {
  const Judgement judgement = judge(value);
  if (!judgement.event && (options_.finite_only || std::isfinite(value))) accept(value);
  ++seen_;
  return judgement;
}

std::vector<double> LightningRule::window() const {
  const auto next = ring_.begin() + static_cast<std::ptrdiff_t>(next_);
  std::vector<double> values(is_full_ ? next : ring_.end(), ring_.end());
  values.insert(values.end(), ring_.begin(), next);
  return values;
}

// Keeps the newest of the values that fit.
void LightningRule::refill(std::span<const double> values, std::size_t phase) {
  lap_ = {};
  is_full_ = false;
  next_ = values.size() >= ring_.size() ? phase % ring_.size() : 0;
  for (const double value : values.last(std::min(values.size(), ring_.size()))) accept(value);
}

void LightningRule::restore(double last, std::span<const double> window) {
  refill(window, 0);
  last_ = last;
}

Json LightningRule::save() const {
  return {{"seen", seen_},
          {"last", json_number(last_)},
          {"values", saved_numbers(window())},
          {"phase", next_}};
}

void LightningRule::load(const Fields& state) {
  seen_ = read_saved_count(state, "seen");
  const double last = state.number("last");
  refill(read_saved_numbers(state, "values", std::numeric_limits<double>::infinity()),
         read_saved_count(state, "phase", largest_window));
  last_ = last;
}

}  // namespace spikeguard
