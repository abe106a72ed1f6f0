#pragma once

#include "settings.hpp"
#include "spikeguard/communicator.hpp"

namespace example {

/// Collective. Trains or resumes, and writes summary.json.
void run_training(const Settings& settings, spikeguard::Communicator& communicator, int local_rank);

/// Runs a batch from its evidence, and prints what happens.
void run_reproduction(const Settings& settings);

}  // namespace example
