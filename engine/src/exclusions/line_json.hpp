#pragma once

#include "exclusions/exclusions.hpp"
#include "support/json.hpp"

namespace spikeguard {

/// One flat object, as docs/formats/excluded-batches.md describes. Equal lines give equal dumps.
Json line_to_json(const ExclusionLine& line);
/// Ignores unknown fields. Throws InputError that names an unknown type, or a bad field.
ExclusionLine line_from_json(const Json& json);

/// Every field round-trips; those that are empty or have their default are left out.
Json event_to_json(const Event& event);
Event event_from_json(const Json& json);

}  // namespace spikeguard
