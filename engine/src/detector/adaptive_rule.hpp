#pragma once

#include <array>
#include <cstdint>

#include "detector/running_statistics.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detector.hpp"

namespace spikeguard {

/// spikeguard's rule; docs/detector.md explains it. Inside, larger is always worse.
class AdaptiveRule {
 public:
  AdaptiveRule(const DetectorOptions& options, int ranks);

  Judgement judge(double value) const;
  Judgement update(double value);
  /// Forgets the level and the spread, and learns them from the next values.
  void start_again();
  /// Counts any further drift from here.
  void accept_drift() { drift_.reset(drift_.average_with(line_.newest())); }

  Json save() const;
  /// Throws InputError.
  void load(const Fields& state);

 private:
  /// This many values make a level, at the start and after a shift.
  static constexpr int row_length = 4;
  using Row = std::array<double, row_length>;

  double inside(double value) const;
  bool is_starting() const { return learnt_ < row_length; }
  bool is_warm() const { return seen_ >= options_.warmup && learnt_ > 0; }
  std::optional<EventKind> classify(double value) const;

  void learn(double value, std::optional<EventKind> event);
  void learn_first(double value);
  double largest_error() const;
  void learn_outlier(double value);
  void start_from(Row values);
  void move_to(double level);
  void forecast();

  DetectorOptions options_;
  int ranks_;
  double rank_widening_;

  /// Finite values in all, and since the last start.
  std::int64_t seen_ = 0;
  std::int64_t learnt_ = 0;
  TrendLine line_;
  ErrorWindow errors_;
  DriftWatch drift_;
  /// The outliers in a row so far, all on one side.
  Row row_{};
  int row_count_ = 0;

  // What follows from the above for the next value.
  double expected_ = 0;
  double spread_ = 0;
  double margin_ = 0;
  double drift_spread_ = 0;
  double drift_margin_ = 0;
};

}  // namespace spikeguard
