#pragma once

#include <array>
#include <optional>

#include "guard/scoreboard.hpp"
#include "spikeguard/gradients.hpp"

namespace spikeguard {

/// What is done with the gradients of one batch, and in which order. Without gradients, each call
/// does nothing.
class GradientCheck {
 public:
  GradientCheck(Gradients* gradients, const GuardOptions& options, int ranks)
      : gradients_(gradients), options_(options), ranks_(ranks) {}

  /// Before the vote: scans, and hands the norms on.
  void measure(Scoreboard& board, Ballot& ballot);
  std::optional<std::string> non_finite_weight();
  /// Adds the names of parameters; `spike` asks for those that hold most of the norm.
  void testify(Testimony& testimony, bool spike);

  /// Collective, after a verdict that applies: zeroes, clips a spike, averages and clips. Returns
  /// the parameter whose average overflowed, if any did; that is the same on every rank.
  std::optional<std::string> prepare(Verdict& verdict, const Scoreboard& board,
                                     const Ballot& ballot);

 private:
  std::optional<ScanResult>& scan_of(Placement placement);
  void scale(Placement placement, double factor);
  double clip_spike(const Scoreboard& board, bool any_averaged);

  Gradients* gradients_;
  const GuardOptions& options_;
  int ranks_;
  std::array<std::optional<ScanResult>, 3> scans_;
  bool local_changed_ = false;
};

}  // namespace spikeguard
