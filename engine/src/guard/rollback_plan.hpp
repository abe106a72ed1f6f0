#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "guard/policy.hpp"

namespace spikeguard {

struct RollbackPlan {
  std::optional<Rollback> rollback;
  std::string why_not;
  /// A rollback did not remove this level, so it belongs to the data and is no damage.
  bool level_stayed = false;
  /// Every rollback removed this level, and it came back. It must not be accepted.
  bool is_damage = false;
};

/// Where to go back to and what to exclude. It follows from the record alone, so the attempts are
/// counted across restarts, and a later run with the same file decides the same.
RollbackPlan plan_rollback(const Event& event, const RollbackOptions& options,
                           const History& history);

/// The earliest of the last `count` trained batches before `batch`; `batch` if there are none.
std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count);

}  // namespace spikeguard
