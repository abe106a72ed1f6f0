#pragma once

#include "analysis/replay.hpp"
#include "analysis/tune.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/record.hpp"

// What the scripts in page/ read. They are built in together, so the layout has no version.
namespace spikeguard::cli {

/// The signals with their events, and the incident table. The replay must have its traces.
/// The caller adds "gaps", a list of sentences about what the log leaves out.
Json run_data(const analysis::Series& series, const analysis::Replay& replay);
/// For the optional fields "exclusions" and "tuning".
Json exclusion_data(const Exclusions& exclusions);
Json tuning_data(const analysis::Tuning& tuning);

}  // namespace spikeguard::cli
