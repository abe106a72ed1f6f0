#pragma once

// The arithmetic of a tally, which the CUDA kernels and the host share. It gives the bits that
// RankDetectors and GradientCheck would, and doubts whatever they treat as a special case.

#include <cmath>

#include "scan/element.hpp"
#include "spikeguard/detail/step_scan.hpp"

namespace spikeguard::scanning {

inline constexpr std::size_t most_tallied_groups = 16;
inline constexpr std::size_t gradient_signal = 1;

struct TallyPlan {
  detail::Forecast forecast;
  /// Their `tensors` count the sums that the scan has made.
  std::array<detail::GradientGroup, most_tallied_groups> groups{};
  std::size_t group_count = 0;
  std::size_t terms = 0;
  std::size_t first_sample = 0;
  std::size_t values = 0;
};

/// nvcc would fuse a product with the sum that follows, and round once where the host does twice.
SPIKEGUARD_ANYWHERE inline double rounded_product(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#else
  return a * b;
#endif
}

/// This rank's share of the squares in all groups of a placement.
struct PlacedSum {
  SquareSum sum{};
  bool exists = false;
};

SPIKEGUARD_ANYWHERE inline PlacedSum sum_placement(const detail::GradientGroup* groups,
                                                   std::size_t count, const SquareSum* tensors,
                                                   Placement placement) {
  PlacedSum placed;
  for (std::size_t i = 0; i < count; tensors += groups[i++].tensors) {
    const detail::GradientGroup& group = groups[i];
    if (group.placement != placement) continue;
    SquareSum sum{};
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (std::size_t tensor = 0; tensor < group.tensors; ++tensor) sum += tensors[tensor];
    placed.sum += {sum.small / group.copies, sum.medium / group.copies, sum.large / group.copies,
                   sum.non_finite};
    placed.exists = true;
  }
  return placed;
}

/// Each of these two adds to the sums, and returns whether all was ordinary.
SPIKEGUARD_ANYWHERE inline bool add_gradients(const TallyPlan& plan, const SquareSum* tensors,
                                              double* sums) {
  constexpr std::size_t signal = gradient_signal;
  for (const Placement placement : {Placement::local, Placement::replicated, Placement::sharded}) {
    const auto [sum, exists] =
        sum_placement(plan.groups.data(), plan.group_count, tensors, placement);
    if (!exists) continue;
    double norm = std::sqrt(sum.medium);
    if (sum.non_finite > 0 || sum.small > 0 || sum.large > 0 || norm > detail::largest_tallied) {
      return false;
    }
    if (placement == Placement::local) {
      if (!plan.forecast.own[signal].holds(norm)) return false;
      sums[detail::first_signal_slot + (2 * signal)] = norm;
      sums[detail::first_signal_slot + (2 * signal) + 1] = 1;
      continue;
    }
    if (placement == Placement::replicated) norm /= std::sqrt(double(plan.forecast.ranks));
    sums[detail::squares_slot] += rounded_product(norm, norm);
    sums[detail::averaged_parts_slot] += 1;
  }
  return true;
}

SPIKEGUARD_ANYWHERE inline bool add_signal(const TallyPlan& plan, std::size_t signal,
                                           const detail::Term* terms, const double* values,
                                           double* sums) {
  const auto read = [&](detail::Operand each) {
    return each.place < 0 ? each.number : values[each.place];
  };
  constexpr detail::Range ordinary{0, detail::largest_tallied};
  bool is_observed = false;
  double weighted_sum = 0;
  double total_weight = 0;
  for (std::size_t i = 0; i < plan.terms; ++i) {
    if (terms[i].signal != signal) continue;
    is_observed = true;
    const double value = read(terms[i].value);
    const double weight = read(terms[i].weight);
    if (weight == 0) continue;
    if (!ordinary.holds(weight) || !ordinary.holds(std::abs(value))) return false;
    weighted_sum += rounded_product(value, weight);
    total_weight += weight;
  }
  if (total_weight == 0) return !is_observed;
  const double value = weighted_sum / total_weight;
  sums[detail::first_signal_slot + (2 * signal)] = rounded_product(value, total_weight);
  sums[detail::first_signal_slot + (2 * signal) + 1] = total_weight;
  return plan.forecast.own[signal].holds(value);
}

/// This rank's part of the all-reduce.
SPIKEGUARD_ANYWHERE inline void add_up_tally(const TallyPlan& plan, const detail::Term* terms,
                                             const SquareSum* tensors, const double* values,
                                             double* sums) {
  const detail::Forecast& forecast = plan.forecast;
  for (std::size_t slot = 0; slot < forecast.slots(); ++slot) sums[slot] = forecast.sums[slot];
  bool is_ordinary = add_gradients(plan, tensors, sums);
  for (std::size_t signal = 0; signal < forecast.signals; ++signal) {
    is_ordinary &= add_signal(plan, signal, terms, values, sums);
  }
  for (std::size_t i = plan.first_sample; i < plan.values; ++i) {
    is_ordinary &= forecast.sample.holds(values[i]);
  }
  sums[detail::doubt_slot] = is_ordinary ? 0 : 1;
}

/// Holds the sums of all ranks against the limits.
SPIKEGUARD_ANYWHERE inline void judge_tally(const detail::Forecast& forecast, const double* sums,
                                            detail::Tally& tally) {
  using namespace detail;
  for (std::size_t slot = 0; slot < forecast.slots(); ++slot) tally.sums[slot] = sums[slot];
  bool passes = forecast.may_pass && sums[reports_slot] == 0 && sums[doubt_slot] == 0 &&
                sums[huge_squares_slot] == 0;
  for (const Slot slot : {place_slot, place_squared_slot}) {
    passes &= sums[slot] == forecast.sums[slot] * forecast.ranks;
  }
  double norm = 0;
  for (std::size_t signal = 0; signal < forecast.signals; ++signal) {
    const double weight = sums[first_signal_slot + (2 * signal) + 1];
    const bool has_averaged = signal == gradient_signal && sums[averaged_parts_slot] > 0;
    if (weight == 0 && !has_averaged) continue;
    double mean = weight == 0 ? 0 : sums[first_signal_slot + (2 * signal)] / weight;
    if (has_averaged) {
      const double averaged = std::sqrt(sums[squares_slot]);
      mean = mean == 0 ? averaged : std::hypot(mean, averaged);
    }
    if (signal == gradient_signal) norm = mean;
    passes &= forecast.mean[signal].holds(mean);
  }
  tally.has_passed = passes;
  tally.clip_factor = passes ? clip_factor(norm, forecast.max_norm) : 1;
}

}  // namespace spikeguard::scanning
