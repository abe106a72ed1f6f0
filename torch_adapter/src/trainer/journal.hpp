#pragma once

#include <optional>
#include <string>

#include "loop/guarded_model.hpp"
#include "record/run_log.hpp"
#include "spikeguard/trainer.hpp"

namespace spikeguard {

/// Writes one row per batch into the run's logs, on rank 0.
class Journal {
 public:
  /// Collective. Opens the logs at the guard's position, and notes the options beside them.
  Journal(GuardedModel& model, const LogOptions& options);

  /// Collective if per-rank values are logged. Begins a row from the guard's readings.
  LogRow row_for(const Verdict& verdict, double own_weight);

  /// These throw on rank 0 alone.
  void write(const LogRow& row);
  void rewind(std::int64_t batch);
  void sync();

 private:
  void add_ranks(LogRow& row, double own_weight);

  GuardedModel& model_;
  bool per_rank_;
  std::optional<RunLog> log_;
};

}  // namespace spikeguard
