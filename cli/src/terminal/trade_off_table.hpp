#pragma once

#include <string>

#include "analysis/tune.hpp"
#include "terminal/table.hpp"

namespace spikeguard::cli {

/// A few thresholds around the chosen one, the setting before, and each other window at its best.
Table trade_off_table(const analysis::SignalTuning& signal);

/// The choice for one signal and what backs it, in a few sentences. The name is left out.
std::string choice_summary(const analysis::SignalTuning& signal);

/// False alarms per 10,000 steps.
double alarm_rate(double alarms, std::size_t steps);

}  // namespace spikeguard::cli
