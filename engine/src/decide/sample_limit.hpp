#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// Says when a loss is absurd beside anything that this rank has met. It keeps the largest sound
/// ones, and the heavier their tail, the further out it puts the limit.
class SampleLimit {
 public:
  /// For the size of a loss. Until enough are known, it goes by `present`.
  double limit(std::span<const double> present) const;
  /// The lowest that it can be, whatever is `present`.
  double least_limit() const;
  void learn(std::span<const double> losses);

  Json save() const;
  void load(const Fields& state);

 private:
  // Descending.
  std::vector<double> largest_;
  std::int64_t count_ = 0;
};

}  // namespace spikeguard
