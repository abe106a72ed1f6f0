#pragma once

#include <span>
#include <string>

#include "analysis/known_faults.hpp"
#include "analysis/replay.hpp"
#include "analysis/trial.hpp"

namespace spikeguard::analysis {

/// "step 60", or "steps 60-63 of a.log" where there are several logs.
std::string name_steps(const BadSteps& bad, std::span<const Series> logs);

/// The first and the last step of an incident.
BatchRange steps_of(const Incident& incident, const Replay& replay);

/// Adds to `tuning.warnings` where its choices are weak. `trials` has one for each of its signals,
/// and `before` the replay of each log under the options that were given.
void warn_of_weak_choices(Tuning& tuning, std::span<const Series> logs, const KnownFaults& faults,
                          std::span<const Trial> trials, std::span<const Replay> before);

}  // namespace spikeguard::analysis
