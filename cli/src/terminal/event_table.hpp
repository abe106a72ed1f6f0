#pragma once

#include <cstddef>
#include <string>

#include "analysis/replay.hpp"
#include "terminal/table.hpp"

namespace spikeguard::cli {

/// The columns for a replay's events, with no rows yet.
Table event_table(const analysis::Series& series);
/// Adds one event, and under it the first reason in its incident for the guard to stop.
void add_event(Table& table, const analysis::Replay& replay, std::size_t incident,
               std::size_t event);
/// Adds an incident. Without `all`, a long one shows only its start, its worst event and its end.
void add_incident(Table& table, const analysis::Replay& replay, std::size_t incident, bool all);

/// How much was flagged and what the guard would have done, in a sentence or two.
std::string replay_summary(const analysis::Series& series, const analysis::Replay& replay);

/// "0-3, 7".
std::string rank_list(const Event& event);

}  // namespace spikeguard::cli
