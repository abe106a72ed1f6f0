#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "agree/sums_and_reports.hpp"
#include "decide/rank_detectors.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {

/// All that the ranks know of one batch. It is the same on every rank.
struct BatchScores {
  std::span<const Signal> signals;
  std::span<const MeanScore> means;
  std::span<const RankReport> reports;
  int ranks = 1;
  std::int64_t batch = 0;
};

/// One event for each signal and kind, with no action yet. If weights are not finite, that is the
/// only event: the batch is not to blame for what follows from it.
std::vector<Event> find_events(const BatchScores& scores, const Exclusions& exclusions);

/// What a skip line holds for the detectors: for each flagged signal its mean, then the ranks'.
std::vector<FlaggedValue> flagged_values(const BatchScores& scores);

bool is_non_finite_gradient(const Event& event);

}  // namespace spikeguard
