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
  /// It did not go even for one batch, which only data can do.
  bool is_of_the_data = false;
  /// Every rollback removed this level, and it came back. It must not be accepted.
  bool is_damage = false;
};

/// Where to go back to and what to exclude. It follows from the record alone, so the attempts are
/// counted across restarts, and a later run with the same file decides the same.
/// A rollback `by_default`, which the user has not asked for, is also refused where many before it
/// have not helped.
RollbackPlan plan_rollback(const Trouble& trouble, const GuardOptions& options, bool by_default,
                           const History& history);

/// The first batch of the rollbacks that led up to this one, each at most `window` before the next;
/// `batch` if there are none.
std::int64_t excluded_in_vain_since(const Exclusions& exclusions, std::int64_t batch, int window);

/// Whether the run is on its way back to where its state stopped being finite. It then scans that
/// state after every step, to find the very batch.
bool retraces_spoilt_state(const Exclusions& exclusions, std::int64_t batch);

/// The earliest of the last `count` trained batches before `batch`; `batch` if there are none.
std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count);

}  // namespace spikeguard
