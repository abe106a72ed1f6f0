#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "experiment/trials.hpp"

namespace spikeguard {

/// Runs a part on this rank while the others run theirs, at a cost of `share` of a batch. True if
/// the trouble shows; empty if the part cannot be run.
using SampleTest = std::function<std::optional<bool>(const detail::Part&, double share)>;

struct SearchRequest {
  /// This rank's micro-batches that hold a trouble, each with its count of samples.
  std::vector<std::pair<std::size_t, std::int64_t>> micro_batches;
  SampleTest test;
  /// Whether there is a known batch, which a rank runs while it is another's turn.
  bool has_known = false;
  /// The search ends when the trials have cost this much in all.
  double most_spent = 0;
};

struct SearchResult {
  /// These two are the same on every rank. The search has named all that there are.
  bool is_complete = false;
  /// On some rank every sample that was tried has failed, so it may not be the samples at all.
  bool all_fail = false;
  /// This rank's, each of which has shown the trouble by itself.
  std::vector<DroppedSample> broken = {};
};

/// Collective. Finds the samples that cause a trouble, by halving. All ranks search at once, unless
/// one rank's trouble shows on the others, as under SyncBatchNorm or in averaged gradients.
SearchResult search_samples(Trials& trials, const SearchRequest& request);

}  // namespace spikeguard
