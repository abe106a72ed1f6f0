#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detector.hpp"

namespace spikeguard {

/// The rule of Lightning's SpikeDetection. `threshold` plays no part in it, and `Judgement::score`
/// is the distance from the mean as a share of the mean, which is what `rtol` bounds.
/// Python's drop-in callback drives it directly, because Lightning judges and learns in two steps.
class LightningRule {
 public:
  /// Throws InputError for a bad option.
  explicit LightningRule(const DetectorOptions& options);

  /// `index` is Lightning's `batch_idx`, which starts again in each epoch, and the warmup with it.
  Judgement judge(double value, std::int64_t index) const;
  /// Lightning calls this when no rank raised and, without `finite_only`, all values are finite.
  void accept(double value);

  /// The same for one stream, indexed by the count of values seen.
  Judgement judge(double value) const { return judge(value, seen_); }
  Judgement update(double value);

  /// Lightning's state: the last accepted value (0 at first), and the window, oldest first.
  double last() const { return last_; }
  std::vector<double> window() const;
  void restore(double last, std::span<const double> window);

  Json save() const;
  void load(const Fields& state);

 private:
  struct Total {
    double sum = 0;
    int count = 0;

    Total with(double value) const;
  };

  void refill(std::span<const double> values, std::size_t phase);

  DetectorOptions options_;
  /// The window is the two-stack queue laid over a ring: once per lap the totals of all tails of
  /// the ring are computed, and the window is such a tail and the lap so far. Nothing is ever
  /// subtracted, so rounding errors cannot pile up and a huge value leaves no trace once it is out.
  std::vector<double> ring_;
  std::vector<Total> tails_;
  Total lap_;
  /// How far the lap has come. It decides the order of the sums, and so their last bit.
  std::size_t next_ = 0;
  bool is_full_ = false;
  double last_ = 0;
  std::int64_t seen_ = 0;
};

}  // namespace spikeguard
