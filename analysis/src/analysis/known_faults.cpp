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

std::vector<std::size_t> KnownFaults::rows_with(std::size_t log, BatchRange steps) const {
  const Series& series = logs_[log];
  std::vector<std::size_t> rows;
  // Between two restarts, the steps are in order.
  for (std::size_t part = 0; part <= series.restarts.size(); ++part) {
    const std::size_t begin = part > 0 ? series.restarts[part - 1] : 0;
    const std::size_t end = part < series.restarts.size() ? series.restarts[part] : series.rows();
    const std::int64_t* all = series.steps.data();
    auto row =
        static_cast<std::size_t>(std::lower_bound(all + begin, all + end, steps.first) - all);
    for (; row < end && all[row] <= steps.last; ++row) rows.push_back(row);
  }
  return rows;
}

bool KnownFaults::add(const BadSteps& bad) {
  const std::size_t recovery_rows = bad.source == BadSteps::Source::user ? 20 : 0;
  bool found = false;
  for (std::size_t log = 0; log < logs_.size(); ++log) {
    if (bad.log.value_or(log) != log) continue;
    std::vector<std::size_t> rows = rows_with(log, bad.steps);
    for (const std::size_t row : rows) {
      const std::size_t end = std::min(row + 1 + recovery_rows, logs_[log].rows());
      for (std::size_t at = row; at < end; ++at) healthy_[log][at] = false;
    }
    found = found || !rows.empty();
    if (rows.empty() || bad.source == BadSteps::Source::ignored) continue;
    faults_.push_back({log, bad.steps, bad.source});
    rows_.push_back(std::move(rows));
  }
  return found;
}

std::string name_range(BatchRange range) {
  if (range.first == range.last) return fmt::format("{}", range.first);
  return fmt::format("{}-{}", range.first, range.last);
}

}  // namespace spikeguard::analysis
