#pragma once

#include <span>

#include "loop/guarded_model.hpp"
#include "spikeguard/trainer.hpp"

namespace spikeguard {

/// Collective. Stores what `reproduce` needs, from the first rank that the verdict names. The
/// weights go with it, since the checkpoints from before the batch are soon pruned.
void save_evidence(GuardedModel& model, const Verdict& verdict, std::span<const MicroBatch> batch,
                   const TrainerOptions& options);

}  // namespace spikeguard
