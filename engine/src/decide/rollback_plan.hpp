#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "decide/events.hpp"

namespace spikeguard {

/// What a run has been through, as far as it bears on a rollback.
struct History {
  const Exclusions& exclusions;
  /// The batches at which there are checkpoints, ascending.
  std::span<const std::int64_t> restore_points;
};

struct RollbackPlan {
  std::optional<Rollback> rollback;
  std::string why_not;
  /// A rollback did not remove this level, so it belongs to the data or the recipe.
  bool level_stayed = false;
  /// Every rollback removed this level, and it came back. It must not be accepted.
  bool is_damage = false;
};

/// Where to go back to and what to exclude. It follows from the record alone, so the attempts are
/// counted across restarts, and a later run with the same file decides the same.
RollbackPlan plan_rollback(const Trouble& trouble, const RollbackOptions& options,
                           const History& history);

/// Whether the run is on its way back to where its state stopped being finite. It then scans that
/// state after every step, to find the very batch.
bool retraces_spoilt_state(const Exclusions& exclusions, std::int64_t batch);

/// The earliest of the last `count` trained batches before `batch`; `batch` if there are none.
std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count);

}  // namespace spikeguard
