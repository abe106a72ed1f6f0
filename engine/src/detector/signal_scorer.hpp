#pragma once

#include <optional>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detector.hpp"

namespace spikeguard {

/// The detectors that one rank keeps for one signal: one on the rank's own value, whose limit
/// widens with the rank count, and one on the all-rank mean, which is the same on every rank.
///
/// On one rank only the mean is judged. Under Lightning's rule only the own value is.
class SignalScorer {
 public:
  SignalScorer(const DetectorOptions& options, int ranks);

  /// Before the all-reduce. `value` may be non-finite, which is judged here on any rank count.
  Judgement judge_own(double value) const;
  /// After it: the mean of the finite values.
  Judgement judge_mean(double mean) const;

  /// Each detector that is given a value learns from it. After an applied batch that is both;
  /// after a skipped one, only those whose judgement was an event. When the mean shifts or drifts,
  /// the own detector accepts that, so that the ranks do not each discover it in turn.
  void learn(std::optional<double> own, std::optional<double> mean);
  /// Forgets the level and the spread. Lightning's rule goes on as it is.
  void start_again();

  Json save() const;
  /// Without `with_own`, the own detector starts afresh. Throws InputError.
  void load(const Json& state, bool with_own);

 private:
  bool judges_own() const;
  bool judges_mean() const;

  int ranks_;
  Detector own_;
  Detector mean_;
};

}  // namespace spikeguard
