#pragma once

#include <optional>
#include <vector>

#include "logs/record.hpp"

namespace spikeguard::logs {

/// The name that counts these records best, judged by its words and by its values.
std::optional<NameId> choose_step(const std::vector<const Record*>& records, Context& context);

}  // namespace spikeguard::logs
