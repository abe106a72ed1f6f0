#pragma once

#include <span>

#include "spikeguard/detail/json.hpp"

namespace spikeguard::cli {

/// Numbers as the bytes of a JavaScript typed array: {"bytes": 4 or 8, "base64": ...}. They are
/// single precision where that loses nothing, or, unless `exact`, nothing that a chart could show.
Json packed_column(std::span<const double> values, bool exact = false);

}  // namespace spikeguard::cli
