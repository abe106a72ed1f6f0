#pragma once

#include <vector>

#include "logs/formats/json_values.hpp"
#include "logs/record.hpp"

namespace spikeguard::logs {

/// Finds the series in a document, wherever they are nested: lists of objects, of rows or of
/// numbers, and objects keyed by step. Each comes back as a list of records in its own order.
std::vector<std::vector<Record>> find_series(const JsonValue& root, Context& context);

}  // namespace spikeguard::logs
