#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "spikeguard/detail/trials.hpp"

namespace spikeguard {

/// How this rank's parameters have changed in size since some restore points.
class Growth {
 public:
  using Sizes = std::vector<detail::WeightSize>;

  /// Notes the sizes at a point, and forgets all others but those that are `kept`.
  void note(std::int64_t batch, Sizes sizes, const std::vector<std::int64_t>& kept);
  /// The logarithm of the factor by which the median element's tensor has grown between two points.
  double between(std::int64_t earlier, std::int64_t later) const;
  /// The parameter that has changed most since a point, if by at least `factor`; else empty.
  std::string most_changed(std::int64_t earlier, const Sizes& now, double factor) const;
  const Sizes& at(std::int64_t batch) const;

 private:
  std::map<std::int64_t, Sizes> sizes_;
  // Such as an adapter's second matrix. Any change is a large factor for these.
  std::set<std::string> begun_at_zero_;
};

}  // namespace spikeguard
