#include "decide/sample_limit.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "detector/saved_fields.hpp"

namespace spikeguard {
namespace {

constexpr std::size_t kept = 16;
constexpr double least_factor = 100;
// Under a power law, one value in e^9 of those past the largest gets as far as the limit.
constexpr double tail_margin = 9;
constexpr double lowest_limit = 1000;
constexpr double most_rise = 4;
constexpr double factor_over_median = 1e4;

}  // namespace

double SampleLimit::limit(std::span<const double> present) const {
  if (largest_.size() < kept) {
    std::vector<double> sizes = largest_;
    for (const double loss : present) {
      if (std::isfinite(loss)) sizes.push_back(std::abs(loss));
    }
    if (sizes.empty()) return std::numeric_limits<double>::max();
    std::ranges::sort(sizes);
    // Means lie closer together than samples.
    return (present.size() == 1 ? factor_over_median / 10 : factor_over_median) *
           std::max(sizes[(sizes.size() - 1) / 2], 1.0);
  }
  // Hill's estimate of the tail's exponent. Losses below 1 have no scale to be absurd on.
  double heaviness = 0;
  for (const double size : largest_) {
    heaviness += std::log(std::max(size, 1.0) / std::max(largest_.back(), 1.0)) / (kept - 1);
  }
  const double factor = std::max(least_factor, std::exp(tail_margin * heaviness));
  return std::clamp(factor * largest_.front(), lowest_limit, std::numeric_limits<double>::max());
}

double SampleLimit::least_limit() const {
  return largest_.size() < kept ? factor_over_median / 10 : limit({});
}

void SampleLimit::learn(std::span<const double> losses) {
  for (const double loss : losses) {
    double size = std::abs(loss);
    if (!std::isfinite(size) || (largest_.size() == kept && size <= largest_.back())) continue;
    // One broken sample that was just under the limit must not let all the others in.
    if (largest_.size() == kept) size = std::min(size, most_rise * std::max(largest_.front(), 1.0));
    largest_.insert(std::ranges::upper_bound(largest_, size, std::greater{}), size);
    if (largest_.size() > kept) largest_.pop_back();
    if (++count_ != kept) continue;
    // The first ones were learnt with nothing to hold them against.
    const double most = least_factor * std::max(largest_[kept / 2], 1.0);
    std::erase_if(largest_, [&](double each) { return each > most; });
  }
}

Json SampleLimit::save() const { return {{"largest", saved_numbers(largest_)}, {"count", count_}}; }

void SampleLimit::load(const Fields& state) {
  largest_ = read_saved_numbers(state, "largest", HUGE_VAL);
  count_ = state.integer("count");
  if (largest_.size() > kept) state.refuse("largest", "a shorter list");
}

}  // namespace spikeguard
