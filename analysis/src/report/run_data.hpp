#pragma once

#include "analysis/replay.hpp"

// What the report's charts and tables are drawn from. Users' text in it has been made printable.

namespace spikeguard::analysis {

/// The run's kept history, each stretch that it abandoned, and the incidents. `replay` must have
/// its traces.
Json run_data(const Series& series, const Replay& replay);
Json table_data(const Table& table);

}  // namespace spikeguard::analysis
