#pragma once

// What the adaptive rule knows of a signal: its level, its spread and its drift.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include <Eigen/Core>

#include "detector/saved_fields.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {

/// The newest values, and the least-squares line through them.
class TrendLine {
 public:
  static constexpr int capacity = 32;

  void push(double value) {
    ring_[next_] = ring_[next_ + capacity] = value;
    next_ = (next_ + 1) % capacity;
  }
  void fill(double value) { ring_.setConstant(value); }

  /// Oldest first.
  std::span<const double, capacity> values() const {
    return std::span<const double, capacity>(ring_.data() + next_, capacity);
  }
  double newest() const { return values().back(); }

  /// The next value on the line through the newest `length`. A rise is never carried forward.
  double predict(int length) const {
    const double* first = values().last(length).data();
    // The usual length is a constant, so that its sums are unrolled.
    if (length == capacity) return predict_from(Eigen::Map<const Values>(first));
    // Eigen orders a sum by the alignment, which the copy keeps the same after a reload.
    using Fewer = Eigen::Array<double, Eigen::Dynamic, 1, 0, capacity>;
    return length == 1 ? *first : predict_from(Fewer(Fewer::Map(first, length)));
  }

 private:
  using Values = Eigen::Array<double, capacity, 1>;

  template <class Used>
  static double predict_from(const Used& used) {
    static const Values places = Values::LinSpaced(0, capacity - 1);
    const auto count = static_cast<double>(used.size());
    const double sum = used.sum();
    const double moment =
        (used * Used::PlainObject::Map(places.data(), used.size())).sum() - sum * ((count - 1) / 2);
    // The slope, times the distance from the middle of the values to the next, times their count.
    const double ahead = moment * (6 / (count - 1));
    return (sum + std::min(ahead, 0.0)) / count;
  }

  // Each value is stored twice, so that the newest ones always lie side by side.
  Eigen::Array<double, 2 * capacity, 1> ring_ = decltype(ring_)::Zero();
  int next_ = 0;
};

/// How large the recent prediction errors are.
///
/// The window is kept as a few blocks, each with a sum of squares and a peak, so its length costs
/// neither time nor memory. Nothing is ever subtracted: rounding errors cannot pile up, and a
/// block leaves no trace once it is out. Early blocks are short, so that the window holds about
/// the last third of a young run and soon forgets its steep start.
class ErrorWindow {
 public:
  /// The largest of 64 normal errors, in standard deviations.
  static constexpr double normal_peak = 2.5;

  explicit ErrorWindow(int length) : length_(length) {}

  void push(double error) {
    ++pushed_;
    ++open_.count;
    open_.squares += error * error;
    open_.peak = std::max(open_.peak, std::abs(error));
    const int covered = open_.count * most_blocks;
    if (covered < length_ && covered < young_share * static_cast<double>(pushed_)) return;
    keep(std::exchange(open_, {}));
    summarise();
  }

  void clear() { *this = ErrorWindow(length_); }

  /// The standard deviation, or more where the peaks show a heavier tail than the normal one.
  double spread() const {
    const double variance =
        (total_.squares + open_.squares) / std::max(total_.count + open_.count, 1);
    return std::max(std::sqrt(variance), total_.peak * (1 / normal_peak));
  }

  Json save() const {
    const auto saved = [](const Block& block) -> Json {
      return {{"count", block.count}, {"squares", block.squares}, {"peak", block.peak}};
    };
    Json blocks = Json::array();
    for (const Block& block : std::span(blocks_).first(block_count_))
      blocks.push_back(saved(block));
    return {{"count", pushed_}, {"blocks", blocks}, {"open", saved(open_)}};
  }

  /// Throws InputError.
  void load(const Fields& state) {
    const auto loaded = [](const Fields& block) -> Block {
      constexpr double most_squares = std::numeric_limits<double>::max() / (most_blocks + 2);
      return {static_cast<int>(read_saved_count(block, "count", largest_window)),
              read_saved_number(block, "squares", 0, most_squares),
              read_saved_number(block, "peak", 0, std::sqrt(most_squares))};
    };
    clear();
    pushed_ = read_saved_count(state, "count");
    for (const Json& block : state.array("blocks")) keep(loaded(Fields(block, "errors.blocks.")));
    open_ = loaded(state.object("open"));
    summarise();
  }

 private:
  static constexpr int most_blocks = 16;
  static constexpr int errors_per_peak = 64;
  static constexpr int fewest_peaks = 3;
  static constexpr double young_share = 0.4;

  struct Block {
    int count = 0;
    double squares = 0;
    double peak = 0;
    double log_peak = 0;
  };

  // These two run once a block. Inlined, they would slow every `push`.
  [[gnu::noinline]] void keep(const Block& block) {
    total_.count += block.count;
    while (block_count_ == most_blocks ||
           (block_count_ > 0 && total_.count - blocks_[0].count >= length_)) {
      total_.count -= blocks_[0].count;
      std::shift_left(blocks_.begin(), blocks_.begin() + block_count_--, 1);
    }
    blocks_[block_count_] = block;
    blocks_[block_count_++].log_peak = block.peak > 0 ? std::log(block.peak) : 0;
  }

  [[gnu::noinline]] void summarise() {
    std::array<double, most_blocks> peaks{};
    int peak_count = 0;
    total_.squares = 0;
    for (const Block& block : std::span(blocks_).first(block_count_)) {
      total_.squares += block.squares;
      // A signal that is mostly constant shows its size only where it moves.
      if (block.peak > 0) peaks[peak_count++] = block.log_peak;
    }
    const int used = std::min(peak_count, fewest_peaks + total_.count / errors_per_peak);
    if (used < peak_count) {
      std::nth_element(peaks.begin(), peaks.begin() + used, peaks.begin() + peak_count,
                       std::greater());
    }
    // The geometric mean, which one burst cannot carry off.
    const double logarithms = std::accumulate(peaks.begin(), peaks.begin() + used, 0.0);
    total_.peak = used > 0 ? std::exp(logarithms / used) : 0;
  }

  int length_;
  std::int64_t pushed_ = 0;
  /// Oldest first.
  std::array<Block, most_blocks> blocks_;
  int block_count_ = 0;
  Block open_;
  /// All of `blocks_`, with their typical peak.
  Block total_;
};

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
