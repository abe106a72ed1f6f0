#pragma once

#include <string_view>

#include "spikeguard/options.hpp"
#include "support/json.hpp"

namespace spikeguard {

/// Throws InputError that names the field, its value and the rule.
void validate(const GuardOptions& options);

/// Everything that an options file can hold, with its version:
///
///     {"version": 1, "loss": {"window": 1024, "threshold": 6, "on_spike": "skip", ...},
///      "grad_norm": {...}, "signals": {"accuracy": {...}}, "on_non_finite_gradient": "skip",
///      "max_grad_norm": null, "lookback": 0, "budget": {...}, "rollback": {...}}
Json options_to_json(const GuardOptions& options);
/// Overrides `options` with the fields that are there, then validates. Unknown keys are refused.
/// Also takes "preset": "lightning" and "on_spike", which apply before the other fields.
void read_options(const Json& json, GuardOptions& options);

/// Throw InputError that lists the allowed names.
Action parse_action(std::string_view name);
EventKind parse_event_kind(std::string_view name);

}  // namespace spikeguard
