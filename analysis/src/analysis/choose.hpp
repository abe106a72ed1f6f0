#pragma once

#include <cstddef>
#include <vector>

#include "analysis/tune.hpp"

namespace spikeguard::analysis {

/// How many false alarms the signal's budget allows in that many steps.
double allowed_alarms(const SignalTuning& signal, std::size_t steps);

/// Sets `chosen` and `evidence` from the settings. Within the budget, it first catches as many of
/// the `wanted` faults as it can.
void choose(SignalTuning& signal, const std::vector<bool>& wanted);

/// The setting that the same rule would choose if there were only this window.
std::size_t best_with_window(const SignalTuning& signal, int window);

}  // namespace spikeguard::analysis
