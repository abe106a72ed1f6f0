#pragma once

#include <optional>
#include <span>

#include "record/exclusion_file.hpp"
#include "spikeguard/communicator.hpp"

namespace spikeguard {

/// The exclusions of a run: in memory on every rank, and on disk on rank 0 alone.
class SharedRecord {
 public:
  /// Collective. Throws InputError on every rank.
  SharedRecord(Communicator& communicator, const GuardOptions& options, Files& files);

  const Exclusions& exclusions() const { return exclusions_; }
  /// Collective. No rank returns before the lines are on disk; if they cannot be, all throw.
  void append(std::span<const ExclusionLine> lines);

 private:
  std::string open(const GuardOptions& options, Files& files);

  Communicator& communicator_;
  std::optional<ExclusionFile> file_;
  Exclusions exclusions_;
};

}  // namespace spikeguard
