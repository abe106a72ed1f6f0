#include "analysis/known_faults.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

namespace spikeguard::analysis {

KnownFaults::KnownFaults(std::span<const Series> logs) : logs_(logs) {
  for (std::size_t log = 0; log < logs.size(); ++log) {
    healthy_.emplace_back(logs[log].rows(), true);
    // No threshold changes what becomes of these, and the guard keeps them from doing harm.
    const auto leave_out_non_finite = [this](const Column& column) {
      for (std::size_t row = 0; row < column.size(); ++row) {
        if (column[row] && !std::isfinite(*column[row])) healthy_.back()[row] = false;
      }
    };
    for (const SignalSeries& signal : logs[log].signals) {
      leave_out_non_finite(signal.values);
      std::ranges::for_each(signal.ranks, leave_out_non_finite);
    }
  }
}

void KnownFaults::set_aside(std::size_t log, std::size_t row) {
  constexpr std::size_t recovery_rows = 20;
  const std::size_t end = std::min(row + 1 + recovery_rows, logs_[log].rows());
  for (; row < end; ++row) healthy_[log][row] = false;
}

bool KnownFaults::add(const BadSteps& bad) {
  const std::size_t count_before = faults_.size();
  for (std::size_t log = 0; log < logs_.size(); ++log) {
    if (bad.log.value_or(log) != log) continue;
    std::vector<std::size_t> rows;
    for (std::size_t row = 0; row < logs_[log].rows(); ++row) {
      const std::int64_t step = logs_[log].steps[row];
      if (step < bad.steps.first || step > bad.steps.last) continue;
      rows.push_back(row);
      set_aside(log, row);
    }
    if (rows.empty()) continue;
    faults_.push_back({log, bad.steps});
    rows_.push_back(std::move(rows));
  }
  return faults_.size() > count_before;
}

std::string name_range(BatchRange range) {
  if (range.first == range.last) return fmt::format("{}", range.first);
  return fmt::format("{}-{}", range.first, range.last);
}

}  // namespace spikeguard::analysis
