#pragma once

#include <algorithm>
#include <span>

#include <Eigen/Core>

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
    static const Values places = Values::LinSpaced(0, capacity - 1);
    const Eigen::Map<const Eigen::ArrayXd> used(values().last(length).data(), length);
    const double count = length;
    const double sum = used.sum();
    if (length == 1) return sum;
    const double moment = (used * places.head(length)).sum() - sum * (count - 1) / 2;
    // The slope, times the distance from the middle of the values to the next one.
    const double ahead = 6 * moment / (count - 1);
    return (sum + std::min(ahead, 0.0)) / count;
  }

 private:
  using Values = Eigen::Array<double, capacity, 1>;

  // Each value is stored twice, so that the newest ones always lie side by side.
  Eigen::Array<double, 2 * capacity, 1> ring_ = decltype(ring_)::Zero();
  int next_ = 0;
};

}  // namespace spikeguard
