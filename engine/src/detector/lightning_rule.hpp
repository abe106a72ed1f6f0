#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "detector/sliding_window.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detector.hpp"

namespace spikeguard {

/// The rule of Lightning's SpikeDetection. `threshold` plays no part in it, and `Judgement::score`
/// is the distance from the mean as a share of the mean, which is what `rtol` bounds.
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
  std::vector<double> window() const { return window_.values(); }
  void restore(double last, std::span<const double> window);

  Json save() const;
  void load(const Fields& state);

 private:
  /// A NaN takes a place in the window, but is left out of the mean.
  struct Total {
    Total() = default;
    explicit Total(double value) : Total(std::isnan(value) ? Total() : Total(value, 1)) {}
    Total(double total, int values) : sum(total), count(values) {}
    Total operator+(const Total& other) const { return {sum + other.sum, count + other.count}; }

    double sum = 0;
    int count = 0;
  };

  DetectorOptions options_;
  SlidingWindow<Total> window_;
  double last_ = 0;
  std::int64_t seen_ = 0;
};

}  // namespace spikeguard
