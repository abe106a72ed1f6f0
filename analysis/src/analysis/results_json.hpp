#pragma once

#include <string_view>

#include "analysis/replay.hpp"
#include "analysis/tune.hpp"
#include "spikeguard/detail/json.hpp"

namespace spikeguard::analysis {

/// The `version` of all JSON that the commands print.
inline constexpr int output_version = 1;

/// The objects that `replay --json` and `tune --json` print; docs/commands.md lists their fields.
Json event_json(const LoggedEvent& logged);
Json incident_json(const Incident& incident, const Replay& replay);
Json replay_json(const Series& series, const Replay& replay);
Json tuning_json(const Tuning& tuning);

/// The options file for a tuning: the chosen windows and thresholds, and what else differs from the
/// defaults. Loading it leaves a program's other options alone.
Json tuned_options_json(const Tuning& tuning);

std::string_view to_string(Evidence evidence);

}  // namespace spikeguard::analysis
