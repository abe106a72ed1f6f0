#include "analysis/series.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

void check_length(const std::string& name, const Column& column, std::size_t rows) {
  if (column.size() == rows) return;
  throw InputError(
      fmt::format("'{}' has {} values for {} steps", excerpt(name), column.size(), rows));
}

Column picked(const Column& column, const std::vector<std::size_t>& rows) {
  Column values;
  values.reserve(rows.size());
  for (const std::size_t row : rows) values.push_back(column[row]);
  return values;
}

}  // namespace

int Series::ranks() const {
  std::size_t most = 1;
  for (const SignalSeries& signal : signals) most = std::max(most, signal.ranks.size());
  return static_cast<int>(most);
}

bool Series::restarts_at(std::size_t row) const {
  return std::binary_search(restarts.begin(), restarts.end(), row);
}

Series series_from_columns(std::string name, const std::vector<std::int64_t>& steps,
                           std::vector<std::pair<std::string, Column>> columns) {
  for (const auto& [signal, values] : columns) check_length(signal, values, steps.size());
  std::ranges::stable_sort(columns, {}, [](const auto& column) {
    return std::pair(column.first != loss_name, column.first != grad_norm_name);
  });
  Series series{.name = std::move(name)};
  for (const auto& column : columns) series.signals.push_back({.name = column.first});
  for (std::size_t row = 0; row < steps.size(); ++row) {
    const auto has_value = [row](const auto& column) { return column.second[row].has_value(); };
    if (std::ranges::none_of(columns, has_value)) continue;
    if (series.rows() > 0 && steps[row] < series.steps.back()) {
      series.restarts.push_back(series.rows());
    }
    series.steps.push_back(steps[row]);
    for (std::size_t i = 0; i < columns.size(); ++i) {
      series.signals[i].values.push_back(columns[i].second[row]);
    }
  }
  return series;
}

void check_series(const Series& series) {
  std::set<std::string> names;
  for (const SignalSeries& signal : series.signals) {
    if (!names.insert(signal.name).second) {
      throw InputError(fmt::format("the signal '{}' is given twice", excerpt(signal.name)));
    }
    check_length(signal.name, signal.values, series.rows());
    for (const Column& column : signal.ranks) check_length(signal.name, column, series.rows());
  }
}

Histories histories_of(const Series& series) {
  Histories found;
  for (std::size_t row = 0; row < series.rows(); ++row) {
    found.kept.push_back(row);
    const std::size_t next = found.abandoned.size();
    if (!series.own || next == series.own->returns.size()) continue;
    const Return& back = series.own->returns[next];
    if (back.row != row) continue;
    auto first = found.kept.end() - 1;
    while (first != found.kept.begin() && series.steps[*(first - 1)] >= back.to_batch) --first;
    found.abandoned.emplace_back(first, found.kept.end());
    found.kept.erase(first, found.kept.end());
  }
  return found;
}

Series kept_series(Series series) {
  if (!series.own) return series;
  const std::vector<std::size_t> rows = histories_of(series).kept;
  Series kept{.name = series.name, .counts_batches = true};
  for (const std::size_t row : rows) {
    const auto note = series.own->notes.find(row);
    const bool is_announced = note != series.own->notes.end() && note->second.is_announced;
    if (kept.rows() > 0 && (is_announced || series.steps[row] < kept.steps.back())) {
      kept.restarts.push_back(kept.rows());
    }
    kept.steps.push_back(series.steps[row]);
  }
  for (const SignalSeries& signal : series.signals) {
    kept.signals.push_back({signal.name, picked(signal.values, rows)});
    for (const Column& rank : signal.ranks) kept.signals.back().ranks.push_back(picked(rank, rows));
  }
  return kept;
}

const RecoveryLine* OwnRun::recovery_of(const Return& back) const {
  return std::get_if<RecoveryLine>(&exclusions().lines()[back.line]);
}

const Event& OwnRun::trouble_of(const Return& back) const {
  const RecoveryLine* line = recovery_of(back);
  return line != nullptr ? line->event
                         : std::get<RollbackLine>(exclusions().lines()[back.line]).event;
}

bool OwnRun::is_in_place(const Return& back) const {
  const RecoveryLine* line = recovery_of(back);
  return line != nullptr && line->in_place;
}

void OwnRun::set_record(ExclusionRecord given) {
  record = std::move(given);
  const std::vector<ExclusionLine>& lines = exclusions().lines();
  is_of_another_run.assign(lines.size(), false);
  all_returns.clear();
  std::int64_t anew_from = max_batch;
  int number = exclusions().rollback_count();
  for (std::size_t i = lines.size(); i-- > 0;) {
    if (const auto* rollback = std::get_if<RollbackLine>(&lines[i])) {
      const Return back{i, rollback->rollback.to_batch, number--};
      if (!exclusions().is_taken_back(i)) all_returns.push_back(back);
    }
    const auto* line = std::get_if<RecoveryLine>(&lines[i]);
    if (line == nullptr) continue;
    is_of_another_run[i] = std::max(line->batch, line->event.batch) > anew_from;
    if (line->kind == RecoveryLine::Kind::go_back) {
      const Return back{i, line->batch, number--};
      if (!is_of_another_run[i]) all_returns.push_back(back);
    }
    if (line->kind == RecoveryLine::Kind::cap && line->note.ends_with(judged_anew)) {
      anew_from = std::min(anew_from, line->batch);
    }
  }
  std::ranges::reverse(all_returns);
}

}  // namespace spikeguard::analysis
