#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "analysis/tune.hpp"

namespace spikeguard::analysis {

/// The parts of some logs that are not healthy, so that a flag there is no false alarm.
class KnownFaults {
 public:
  /// Every non-finite value is one from the start. The logs must outlive this.
  explicit KnownFaults(std::span<const Series> logs);

  /// Adds a fault for each log that it applies to. False if none has such a step.
  bool add(const BadSteps& bad);

  /// Each has its `log` set.
  const std::vector<BadSteps>& faults() const { return faults_; }
  const std::vector<std::size_t>& rows_of(std::size_t fault) const { return rows_[fault]; }
  /// False in a fault, and while the run recovers from one.
  bool is_healthy(std::size_t log, std::size_t row) const { return healthy_[log][row]; }

 private:
  std::vector<std::size_t> rows_with(std::size_t log, BatchRange steps) const;

  std::span<const Series> logs_;
  std::vector<BadSteps> faults_;
  std::vector<std::vector<std::size_t>> rows_;
  std::vector<std::vector<bool>> healthy_;
};

/// "60", or "60-63".
std::string name_range(BatchRange range);

}  // namespace spikeguard::analysis
