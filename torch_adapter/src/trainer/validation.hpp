#pragma once

#include <map>
#include <optional>
#include <string>

#include "loop/guarded_model.hpp"
#include "trainer/forward.hpp"

namespace spikeguard {

/// Collective. The weighted means over all ranks, as "val_loss" and "val_" before each signal's
/// name. Ranks may have different amounts of data.
std::map<std::string, double> run_validation(GuardedModel& model, const Forward& forward,
                                             DataSource& source, std::optional<std::int64_t> most);

}  // namespace spikeguard
