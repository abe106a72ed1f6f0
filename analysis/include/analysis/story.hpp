#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/replay.hpp"

// What happened in a run, in the few sentences that `inspect` and `report` open with. All text is
// safe to print.

namespace spikeguard::analysis {

/// What the guard's decisions took from a run.
struct Cost {
  /// Batches that were run and left no update in the final weights.
  std::uint64_t steps = 0;
  /// Batches that are never trained on, and samples that are left out of other batches.
  std::uint64_t batches = 0;
  std::uint64_t samples = 0;

  bool is_nothing() const { return steps + batches + samples == 0; }
};

/// One trouble, or all troubles of one kind. Each text is whole sentences, or empty.
struct Episode {
  /// From the first to the last batch that it touched.
  BatchRange batches;
  std::optional<Cause> cause;
  std::string what;
  std::string evidence;
  std::string done;
  Cost cost;
  std::string cost_in_words;
  /// For a return, whose `batches` begin at its restore point.
  std::optional<std::int64_t> noticed_at;

  std::string text() const;
};

struct NextStep {
  std::string why;
  /// To be pasted; empty where there is nothing to type.
  std::string command;
};

struct Story {
  /// How the run ended, in one word; docs/commands.md lists them.
  std::string ending;
  std::string opening;
  /// In the order in which they were noticed.
  std::vector<Episode> episodes;
  std::string closing;
  Cost cost;
  std::vector<NextStep> next_steps;

  /// The costliest few, for a page or a terminal, and then a sentence about the others if any.
  std::vector<Episode> main_episodes() const;
};

/// From a guarded run's files. The series must have its `own`, and may have no rows.
Story story_of_run(const Series& series);
/// From any other log, and what the guard would have made of it. `read_flags` are those that the
/// log was read with, each after a blank.
Story story_of_log(const Series& series, const Replay& replay, std::string_view read_flags);

/// Whether the loss has ended far above its best, or not finite.
bool has_ended_worse(const Series& series);

Json story_json(const Story& story);
Json next_steps_json(const Story& story);

}  // namespace spikeguard::analysis
