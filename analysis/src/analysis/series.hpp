#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace spikeguard::analysis {

/// One entry per row. An empty one was not logged, which is not the same as NaN.
using Column = std::vector<std::optional<double>>;

struct SignalSeries {
  /// "loss", "grad_norm", or a name of the user's.
  std::string name;
  /// The all-rank value.
  Column values;
  /// Each rank's own value; no columns where they were not logged.
  std::vector<Column> ranks;
};

/// A run's log in memory.
struct Series {
  /// For messages.
  std::string name;
  std::vector<std::int64_t> steps;
  /// The rows at which the run went back to an earlier step, ascending.
  std::vector<std::size_t> restarts;
  std::vector<SignalSeries> signals;
  /// The `steps` are batch indices, as in a guarded run's own log.
  bool counts_batches = false;

  /// Sets `steps`, and `restarts` to where they go backwards.
  void set_steps(std::vector<std::int64_t> all_steps);

  std::size_t rows() const { return steps.size(); }
  /// What a row is called.
  const char* unit() const { return counts_batches ? "batch" : "step"; }
  const char* units() const { return counts_batches ? "batches" : "steps"; }
  /// The rank count of the per-rank columns; 1 without any.
  int ranks() const;
  bool restarts_at(std::size_t row) const;
  /// Throws InputError if a column's length is not `rows()`, or a name comes twice.
  void check() const;
};

}  // namespace spikeguard::analysis
