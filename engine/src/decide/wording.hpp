#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// Words verdicts for the user. It counts the batches that one rank alone spoilt, to point at a
/// rank that keeps doing so.
class Narrator {
 public:
  explicit Narrator(int ranks) : ranks_(ranks) {}

  /// Counts an event of an earlier start.
  void remember(const Event& event) { count(event); }
  /// The lines to print, none for a healthy batch. With `lacks_checkpoint`, an accepted level of
  /// the loss would have been rolled back if there were one.
  std::vector<std::string> lines_for(const Verdict& verdict, bool lacks_checkpoint);

 private:
  struct SpoiltBatches {
    std::int64_t count = 0;
    std::int64_t report_at = 3;
    std::int64_t last = -1;
  };

  std::optional<std::string> count(const Event& event);

  int ranks_;
  std::map<int, SpoiltBatches> spoilt_by_rank_;
  std::int64_t spoilt_in_all_ = 0;
};

/// The `events` cell of metrics.csv.
std::string events_in_short(const Verdict& verdict);

}  // namespace spikeguard
