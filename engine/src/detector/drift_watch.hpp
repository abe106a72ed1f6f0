#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "detector/saved_fields.hpp"
#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// Follows a fast moving average, and how far it has risen above the signal's recent low.
class DriftWatch {
 public:
  void reset(double level) {
    average_ = low_ = earlier_low_ = level;
    lap_ = rising_ = 0;
  }

  double low() const { return std::min(low_, earlier_low_); }
  /// The average and the rise, if `value` came next.
  double average_with(double value) const { return average_ + gain * (value - average_); }
  double rise_with(double value) const { return average_with(value) - low(); }
  /// How many values ago the rise began, if it was steady: only its last two thirds are counted.
  std::int64_t age() const { return 1 + rising_ + rising_ / 2; }

  /// How far the average strays, as a share of how far one value does. It is further where errors
  /// tend to keep their sign, as in a smoothed loss or the mean of many ranks.
  double stray() const { return 0.45 + 2 * std::max(persistence_ - 0.5, 0.0); }

  void push(double value, double expected, double allowed_rise) {
    const bool was_above = std::exchange(above_, value > expected);
    persistence_ += (static_cast<double>(above_ == was_above) - persistence_) * (0.5 / lap_length);
    rising_ = 3 * rise_with(value) > allowed_rise ? rising_ + 1 : 0;
    average_ = average_with(value);
    // A low counts only where the slower line confirms it.
    const double level = std::max(average_, expected);
    low_ = std::min(low_, level);
    if (++lap_ < lap_length) return;
    earlier_low_ = low_;
    low_ = level;
    lap_ = 0;
  }

  Json save() const {
    return {{"average", average_}, {"low", low_},     {"earlier_low", earlier_low_}, {"lap", lap_},
            {"rising", rising_},   {"above", above_}, {"persistence", persistence_}};
  }
  /// Throws InputError, also for a level whose size is past `largest`.
  void load(const Fields& state, double largest) {
    average_ = read_saved_number(state, "average", -largest, largest);
    low_ = read_saved_number(state, "low", -largest, largest);
    earlier_low_ = read_saved_number(state, "earlier_low", -largest, largest);
    lap_ = read_saved_count(state, "lap", lap_length - 1);
    rising_ = read_saved_count(state, "rising");
    above_ = state.boolean("above");
    persistence_ = read_saved_number(state, "persistence", 0, 1);
  }

 private:
  static constexpr double gain = 0.2;
  static constexpr int lap_length = 256;

  double average_ = 0;
  /// The lows of this lap and of the one before.
  double low_ = 0;
  double earlier_low_ = 0;
  std::int64_t lap_ = 0;
  std::int64_t rising_ = 0;
  /// Whether the last value was above the expected one, and how often that repeats.
  bool above_ = false;
  double persistence_ = 0.5;
};

}  // namespace spikeguard
