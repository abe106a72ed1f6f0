#pragma once

#include "settings.hpp"
#include "spikeguard/communicator.hpp"

namespace example {

/// Collective. Trains or resumes, and writes summary.json.
/// From now on, a SIGUSR1 that comes before or after training kills nothing. An early one stops the
/// run at its first batch.
void hold_stop_signal();

void run_training(const Settings& settings, spikeguard::Communicator& communicator, int local_rank);

/// Runs a batch from its evidence, and prints what happens.
void run_reproduction(const Settings& settings);

}  // namespace example
