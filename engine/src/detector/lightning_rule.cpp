#include "detector/lightning_rule.hpp"

#include <algorithm>
#include <limits>

#include "detector/saved_fields.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {

LightningRule::LightningRule(const DetectorOptions& options)
    : options_(options), window_((validate(options), options.window)) {}

Judgement LightningRule::judge(double value, std::int64_t index) const {
  const Total total = window_.summary();
  const double mean =
      total.count > 0 ? total.sum / total.count : std::numeric_limits<double>::quiet_NaN();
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
  window_.push(value);
  last_ = value;
}

Judgement LightningRule::update(double value) {
  const Judgement judgement = judge(value);
  if (!judgement.event && (options_.finite_only || std::isfinite(value))) accept(value);
  ++seen_;
  return judgement;
}

void LightningRule::restore(double last, std::span<const double> window) {
  last_ = last;
  window_.assign(window);
}

Json LightningRule::save() const {
  return {{"seen", seen_},
          {"last", json_number(last_)},
          {"values", saved_numbers(window_.values())},
          {"phase", window_.phase()}};
}

void LightningRule::load(const Fields& state) {
  seen_ = read_saved_count(state, "seen");
  last_ = state.number("last");
  window_.assign(read_saved_numbers(state, "values", std::numeric_limits<double>::infinity()),
                 static_cast<int>(read_saved_count(state, "phase", largest_window)));
}

}  // namespace spikeguard
