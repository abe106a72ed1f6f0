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

}  // namespace spikeguard
