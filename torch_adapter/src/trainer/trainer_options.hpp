#pragma once

#include "spikeguard/trainer.hpp"

namespace spikeguard {

/// Collective. Throws InputError on every rank for an option that is bad, or differs among them.
void require_usable(Communicator& communicator, const TrainerOptions& options, bool has_validation);

}  // namespace spikeguard
