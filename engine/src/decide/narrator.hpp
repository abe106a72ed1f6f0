#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// Chooses what the user is told. Events that follow each other closely are one incident, which is
/// told when it begins, and again only if it takes another turn.
class Narrator {
 public:
  Narrator(int ranks, bool watched) : ranks_(ranks), watched_(watched) {}

  /// Counts an event of an earlier start.
  void remember(const Event& event) { count(event); }
  /// The lines to print, none for a healthy batch.
  std::vector<std::string> lines_for(const Verdict& verdict);
  /// Ends the incident. Returns what became of its batches, if that was not told yet.
  std::optional<std::string> sum_up();
  /// Whether this batch is in the range of a rollback that was just told.
  bool has_told_of_excluding(std::int64_t batch) const;

 private:
  struct Incident {
    BatchRange batches;
    Action action = Action::observe;
    /// The batches with that action, and whether the last message was about the last of them.
    std::int64_t count = 0;
    bool is_told = true;
    bool is_of_gradient = true;
    bool has_named_a_rank = false;
    std::set<std::string> turns;
  };
  /// The batches in which the guard had to act for one rank alone.
  struct SpoiltBatches {
    std::int64_t count = 0;
    std::int64_t transient = 0;
    /// Those whose loss was ordinary, and whose gradient was out of all proportion.
    std::int64_t gradient_only = 0;
    std::int64_t report_at = 3;
    std::int64_t last = -1;
  };

  /// The last drift of a signal that was told.
  struct Drift {
    std::int64_t batch = 0;
    double from = 0;
    double to = 0;
  };

  bool continues_drift(const Event& event);
  bool is_news(const Verdict& verdict);
  std::optional<std::string> count(const Event& event);

  int ranks_;
  bool watched_;
  std::optional<Incident> incident_;
  std::optional<BatchRange> rolled_back_;
  std::map<std::string, Drift> drifts_;
  std::map<int, SpoiltBatches> spoilt_by_rank_;
  std::int64_t spoilt_in_all_ = 0;
};

}  // namespace spikeguard
