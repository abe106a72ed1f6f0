#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <Eigen/Core>

namespace spikeguard {

/// The last `capacity` values and a summary of them, in amortised constant time.
///
/// This is the two-stack queue laid over a ring: once per lap the summaries of all tails of the
/// ring are computed, and the window is such a tail joined to the lap so far. Nothing is ever
/// subtracted, so rounding errors cannot pile up and a huge value leaves no trace once it is out.
///
/// `Summary` is empty when default-built, is built from one value, and is joined with `+`.
template <class Summary>
class SlidingWindow {
 public:
  explicit SlidingWindow(int capacity)
      : values_(Eigen::ArrayXd::Zero(capacity)), tails_(static_cast<std::size_t>(capacity)) {}

  int capacity() const { return static_cast<int>(values_.size()); }
  int size() const { return size_; }
  Summary summary() const { return size_ == capacity() ? tails_[next_] + lap_ : lap_; }

  void push(double value) {
    values_[next_] = value;
    lap_ = lap_ + Summary(value);
    size_ = std::min(size_ + 1, capacity());
    if (++next_ < capacity()) return;
    Summary tail;
    while (next_ > 0) {
      --next_;
      tails_[next_] = tail = Summary(values_[next_]) + tail;
    }
    lap_ = {};
  }

  void clear() {
    lap_ = {};
    next_ = size_ = 0;
  }

  /// Oldest first.
  std::vector<double> values() const {
    std::vector<double> ordered(values_.begin(), values_.begin() + size_);
    std::rotate(ordered.begin(), ordered.begin() + next_, ordered.end());
    return ordered;
  }
  /// How far the lap has come. It decides the order of the sums, and so their last bit.
  int phase() const { return next_; }

  /// Keeps the newest of `values` that fit.
  void assign(std::span<const double> values, int phase = 0) {
    clear();
    if (values.size() >= tails_.size()) next_ = phase % capacity();
    for (const double value : values.last(std::min(values.size(), tails_.size()))) push(value);
  }

 private:
  Eigen::ArrayXd values_;
  std::vector<Summary> tails_;
  Summary lap_;
  int next_ = 0;
  int size_ = 0;
};

}  // namespace spikeguard
