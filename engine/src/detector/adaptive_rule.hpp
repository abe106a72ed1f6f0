#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "detector/sliding_window.hpp"
#include "spikeguard/detector.hpp"
#include "support/json.hpp"

namespace spikeguard {

/// spikeguard's rule; docs/detector.md explains it. Inside, larger is always worse.
class AdaptiveRule {
 public:
  AdaptiveRule(const DetectorOptions& options, int ranks);

  Judgement judge(double value) const;
  Judgement update(double value);
  /// Takes `value` as the new level.
  void move_to(double value);

  Json save() const;
  void load(const Fields& state);

 private:
  struct Errors {
    Errors() = default;
    explicit Errors(double error) : squares(error * error), largest(std::abs(error)) {}
    Errors operator+(const Errors& other) const {
      Errors sum;
      sum.squares = squares + other.squares;
      sum.largest = std::max(largest, other.largest);
      sum.second = std::max({second, other.second, std::min(largest, other.largest)});
      return sum;
    }
    double squares = 0;
    double largest = 0;
    double second = 0;
  };

  void forecast();
  double smoothed(double value) const;

  DetectorOptions options_;
  double widening_;
  std::vector<double> recent_;
  SlidingWindow<Errors> errors_;
  std::int64_t seen_ = 0;
  std::int64_t streak_ = 0;
  double average_ = 0;
  double lowest_ = 0;
  std::int64_t lowest_age_ = 0;
  double expected_ = 0;
  double spread_ = 0;
};

}  // namespace spikeguard
