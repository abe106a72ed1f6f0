#pragma once

#include <optional>
#include <string>
#include <vector>

#include "decide/events.hpp"
#include "decide/progress.hpp"
#include "experiment/sample_search.hpp"
#include "experiment/suspects.hpp"

namespace spikeguard {

/// What the experiments have shown of a sudden trouble, and what follows. The same on every rank.
struct Diagnosis {
  enum class Remedy { train_on, train_again, drop_samples, skip, inquire, go_back };

  Remedy remedy = Remedy::train_on;
  std::optional<Cause> cause = {};
  /// The trouble, with the ranks that are to blame for it.
  Event event = {};
  std::string reason = {};
  /// Of all ranks, and the share of a micro-batch that stays on average.
  std::vector<DroppedSample> samples = {};
  double kept = 1;
};

/// A micro-batch that was sound, and that the adapter has kept.
struct KnownBatch {
  double loss = 0;
  /// The snapshot that has the weights which gave that loss.
  Trials::Slot slot;
};

/// What is at hand for experiments on one batch.
struct Means {
  const Progress& progress;
  /// This rank's limit on the size of a loss.
  double limit = 0;
  /// The oldest trusted snapshot, which is the least likely to share a damage.
  Trials::Slot older = {};
  std::optional<KnownBatch> known = {};
  /// The experiments end when they have cost this much in all.
  double most_spent = 0;
  /// What a finite spike's experiments may cost, which mostly find nothing.
  double credit = 0;
  /// A batch's mean loss above this is tested whatever the credit.
  double gross_loss = 0;
  /// Of finite values, only the hardware is asked about.
  bool asks_only_hardware = false;
  /// The state is judged by a signal of the user's, so a finite loss says nothing of it.
  bool has_own_signal = false;
  /// Some rank has failed on the known batch, and is tried on it again.
  bool doubts_a_rank = false;
  /// The run has gone back from this very batch, and capped the rate.
  bool has_returned_for_it = false;
  /// Samples were dropped from this batch already.
  bool is_thinned = false;
  /// A batch that is run again for a NaN may be probed for where that began.
  bool may_probe = true;
};

/// Collective. `troubles` are those that the check of the batch's pass has found.
Diagnosis diagnose(Trials& trials, const Means& means, std::span<const Trouble> troubles,
                   std::int64_t batch);

}  // namespace spikeguard
