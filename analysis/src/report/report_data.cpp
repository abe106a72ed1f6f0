#include "report/report_data.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "analysis/known_faults.hpp"
#include "analysis/results_json.hpp"
#include "report/packed_column.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/event_table.hpp"
#include "terminal/exclusion_table.hpp"
#include "terminal/trade_off_table.hpp"

namespace spikeguard::cli {
namespace {

constexpr double not_logged = std::numeric_limits<double>::quiet_NaN();

Json empty_table_data(const Table& table) {
  Json columns = Json::array();
  for (const TableColumn& column : table.columns) {
    columns.push_back({{"title", column.title}, {"numeric", column.numeric}});
  }
  return {{"columns", std::move(columns)}, {"groups", Json::array()}};
}

// A row whose first cell is empty belongs to the one above it.
Json table_data(const Table& table) {
  Json data = empty_table_data(table);
  Json& groups = data["groups"];
  for (const Cells& cells : table.rows) {
    if (groups.empty() || !cells.front().empty()) groups.push_back({{"rows", Json::array()}});
    groups.back()["rows"].push_back(cells);
  }
  return data;
}

Json incident_data(const analysis::Series& series, const analysis::Replay& replay) {
  Table table = event_table(series);
  for (std::size_t i = 0; i < replay.incidents.size(); ++i) add_incident(table, replay, i, false);
  Json data = table_data(table);
  for (std::size_t i = 0; i < replay.incidents.size(); ++i) {
    Json& group = data["groups"][i];
    group["first_row"] = replay.events[replay.incidents[i].first].row;
    group["last_row"] = replay.events[replay.incidents[i].last].row;
  }
  return data;
}

Json column_data(const analysis::SignalSeries& signal, const analysis::Trace& trace) {
  std::vector<double> values;
  values.reserve(signal.values.size());
  for (const auto& value : signal.values) values.push_back(value.value_or(not_logged));
  Json columns = {{"value", packed_column(values)},
                  {"expected", packed_column(trace.expected)},
                  {"limit", packed_column(trace.limit)}};
  if (signal.ranks.size() < 2) return columns;

  std::vector<double> lowest(values.size(), not_logged);
  std::vector<double> highest = lowest;
  for (const analysis::Column& column : signal.ranks) {
    for (std::size_t row = 0; row < column.size(); ++row) {
      lowest[row] = std::fmin(lowest[row], column[row].value_or(not_logged));
      highest[row] = std::fmax(highest[row], column[row].value_or(not_logged));
    }
  }
  columns["lowest_rank"] = packed_column(lowest);
  columns["highest_rank"] = packed_column(highest);
  return columns;
}

Json event_data(const std::string& signal, const analysis::Replay& replay, bool with_ranks) {
  Json events = Json::array();
  for (const auto& [row, event, stop_reason] : replay.events) {
    if (event.signal != signal) continue;
    events.push_back({row, to_string(event.kind), to_string(event.action), json_number(event.value),
                      json_number(event.expected), json_number(event.limit),
                      with_ranks ? name_ranks(event.ranks) : ""});
  }
  return events;
}

}  // namespace

Json run_data(const analysis::Series& series, const analysis::Replay& replay) {
  Json signals = Json::array();
  for (std::size_t i = 0; i < series.signals.size(); ++i) {
    const analysis::SignalSeries& signal = series.signals[i];
    const auto is_logged = [](const auto& value) { return value.has_value(); };
    if (signal.ranks.empty() && std::ranges::none_of(signal.values, is_logged)) continue;
    signals.push_back({{"name", signal.name},
                       {"columns", column_data(signal, replay.traces[i])},
                       {"events", event_data(signal.name, replay, series.ranks() > 1)}});
  }
  const std::vector<double> steps(series.steps.begin(), series.steps.end());
  return {{"name", series.name},
          {"summary", replay_summary(series, replay)},
          {"unit", series.unit()},
          {"steps", packed_column(steps, true)},
          {"restarts", series.restarts},
          {"signals", std::move(signals)},
          {"incidents", incident_data(series, replay)}};
}

Json exclusion_data(const Exclusions& exclusions) {
  Json ranges = Json::array();
  for (std::size_t i = 0; i < exclusions.lines().size(); ++i) {
    if (exclusions.is_superseded(i)) continue;
    const ExclusionLine& line = exclusions.lines()[i];
    const BatchRange range = range_of(line);
    ranges.push_back({{"first", range.first},
                      {"last", range.last},
                      {"text", fmt::format("excluded {}: {}", analysis::name_range(range),
                                           excerpt(exclusion_reason(line), 120))}});
  }
  std::vector<std::string> sentences = recurrence_sentences(exclusions);
  sentences.insert(sentences.begin(), exclusion_summary(exclusions));
  return {{"ranges", std::move(ranges)},
          {"sentences", sentences},
          {"table", table_data(exclusion_table(exclusions))}};
}

Json tuning_data(const analysis::Tuning& tuning) {
  Json data = analysis::tuning_json(tuning);
  for (std::size_t i = 0; i < tuning.signals.size(); ++i) {
    data["signals"][i]["summary"] = choice_summary(tuning.signals[i]);
    data["signals"][i]["table"] = table_data(trade_off_table(tuning.signals[i]));
  }
  return data;
}

}  // namespace spikeguard::cli
