#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "analysis/replay.hpp"

namespace spikeguard::analysis {

/// Brings into the replay of a guarded run what its values cannot show: the decisions that the
/// policy knew of, the changes that were announced, and what experiments found.
class RecordFollower {
 public:
  /// The series must have its `own`, and outlive this. `options` are those of the replay.
  RecordFollower(const Series& series, const GuardOptions& options);

  /// The job is a new one, and knows of no decision yet.
  void start_again() { told_ = 0; }
  /// Tells the job of the decisions up to the next return, and moves it to the row's batch.
  Circumstances prepare(SimulatedJob& job, std::size_t row);
  /// Makes the events that the job has found in that row agree with the record.
  void complete(std::size_t row, std::vector<LoggedEvent>& events) const;
  /// The return that this row ends in, or null. The rows after it belong to the next attempt.
  const Return* take_return(std::size_t row);

 private:
  const OwnRun& run() const { return *series_.own; }
  const Return* return_at(std::size_t row) const;
  std::vector<const ExclusionLine*> lines_at(std::size_t row) const;
  void add_return(const Return& back, std::vector<LoggedEvent>& events) const;
  void add_finding(const RecoveryLine& line, std::vector<LoggedEvent>& events) const;
  void add_noted(std::size_t row, std::vector<LoggedEvent>& events) const;

  const Series& series_;
  // The replay has the very options that the run acted on, so its verdicts are the run's.
  bool repeats_the_run_ = false;
  // But the log has only the mean of its ranks.
  bool lacks_ranks_;
  bool recovers_;
  std::size_t returns_taken_ = 0;
  std::size_t told_ = 0;
  // The lines that the job was told of, less those that a return has abandoned.
  std::multimap<std::int64_t, std::size_t> lines_by_batch_;
  std::size_t indexed_ = 0;
};

}  // namespace spikeguard::analysis
