#pragma once

#include <string>
#include <string_view>

#include "spikeguard/anomaly.hpp"

namespace spikeguard::probes {

/// Such as "aten::log after `blocks.0.norm`", or "the input `batch.mask`".
std::string name_origin(const Finding& finding);

/// Adds a clause to the finding's note.
void add_note(Finding& finding, std::string_view clause);

/// An autograd node's name, which for a custom Function is that of the user's class.
std::string short_node_name(std::string name);

}  // namespace spikeguard::probes
