#pragma once

#include <span>

#include "loop/guarded_model.hpp"
#include "spikeguard/trainer.hpp"

namespace spikeguard {

/// A batch that was refused, the rank to blame, and what was reported.
struct Incident {
  std::int64_t batch = 0;
  int rank = 0;
  std::string report;
};

/// Blames the first rank that the deciding event names. The verdict must have events.
Incident incident_of(const Verdict& verdict);

/// Collective. Stores what `reproduce` needs. The weights go with it, since the checkpoints from
/// before the batch are soon pruned.
void save_evidence(GuardedModel& model, const Incident& incident, std::span<const MicroBatch> batch,
                   const TrainerOptions& options);

}  // namespace spikeguard
