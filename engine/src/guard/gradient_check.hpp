#pragma once

#include <array>
#include <optional>

#include "decide/rank_detectors.hpp"
#include "spikeguard/gradients.hpp"

namespace spikeguard {

/// What is done with the gradients of one batch, and in which order. Without gradients, each call
/// does nothing.
class GradientCheck {
 public:
  /// `is_clipped` after a tally that has passed.
  GradientCheck(Gradients* gradients, const GuardOptions& options, int ranks, bool is_clipped)
      : gradients_(gradients), options_(options), ranks_(ranks), is_clipped_(is_clipped) {}

  /// Before the all-reduce: scans, and hands the norms on.
  void measure(RankDetectors& detectors, StepSums& sums, bool has_scaler);
  std::optional<std::string> non_finite_weight();
  /// Adds the names of parameters; `spike` asks for those that hold most of the norm.
  void add_names(RankReport& report, bool spike);

  /// Collective, after a verdict that applies: zeroes, clips a spike, averages and clips. Returns
  /// the parameter whose average overflowed, if any did; that is the same on every rank.
  std::optional<std::string> prepare(Verdict& verdict, const RankDetectors& detectors,
                                     const StepSums& sums);

 private:
  std::optional<ScanResult>& scan_of(Placement placement);
  void scale(Placement placement, double factor);
  double clip_spike(const RankDetectors& detectors, bool any_averaged);

  Gradients* gradients_;
  const GuardOptions& options_;
  int ranks_;
  bool is_clipped_;
  std::array<std::optional<ScanResult>, 3> scans_;
  bool local_changed_ = false;
};

}  // namespace spikeguard
