#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "spikeguard/detail/record.hpp"

namespace spikeguard::analysis {

/// A rank, or a whole host, that spoilt several batches.
struct Suspect {
  /// Empty for a host on which several ranks were at fault.
  std::optional<int> rank;
  std::string host;
  std::size_t batches = 0;
};

struct Recurrence {
  /// The batches that one rank alone spoilt, in a job of several.
  std::size_t single_rank_batches = 0;
  /// Those with more than one of them, most first.
  std::vector<Suspect> suspects;
};

/// Superseded lines count too: a rollback undoes the damage, not the fault.
Recurrence find_recurrence(const Exclusions& exclusions);

/// The event behind a line; null for a range that was excluded without one.
const Event* event_of(const ExclusionLine& line);

}  // namespace spikeguard::analysis
