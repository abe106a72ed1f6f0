#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// The learning rates that a run has stepped at, and what a cap makes of the next one. A rate is
/// that of the parameter group which has the highest.
class Rates {
 public:
  /// What to multiply all groups' rates by. The schedule keeps its shape below its own peak.
  double factor(double scheduled, std::optional<double> cap) const;
  void learn(std::int64_t step, double scheduled, double factor);

  double last() const { return last_; }
  /// The highest that the schedule has held for three steps, so that one slip is no peak.
  double peak() const { return peak_; }
  /// Whether the rate was about as high when the run was half as old.
  bool was_held(std::int64_t step) const;

  Json save() const;
  void load(const Fields& state);

 private:
  std::vector<double> recent_;
  double peak_ = 0;
  double last_ = 0;
  // The rate at ever wider steps, back to half the run's age.
  std::vector<double> earlier_steps_;
  std::vector<double> earlier_rates_;
};

}  // namespace spikeguard
