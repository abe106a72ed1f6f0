#include "report/run_data.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include <fmt/format.h>
#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

using Rows = std::vector<std::size_t>;

constexpr double not_logged = std::numeric_limits<double>::quiet_NaN();

std::string to_base64(std::span<const std::byte> bytes) {
  using namespace boost::archive::iterators;
  using Digits = base64_from_binary<transform_width<const char*, 6, 8>>;
  const auto* first = reinterpret_cast<const char*>(bytes.data());
  std::string text((bytes.size() + 2) / 3 * 4, '=');
  std::copy(Digits(first), Digits(first + bytes.size()), text.begin());
  return text;
}

bool fits_floats(std::span<const double> values, bool exact) {
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  double worst_error = 0;
  for (const double value : values) {
    if (!std::isfinite(value) || value == 0) continue;
    const double size = std::abs(value);
    if (size > std::numeric_limits<float>::max() || size < std::numeric_limits<float>::min()) {
      return false;
    }
    low = std::min(low, value);
    high = std::max(high, value);
    worst_error = std::max(worst_error, std::abs(static_cast<float>(value) - value));
  }
  return worst_error == 0 || (!exact && worst_error < 1e-5 * (high - low));
}

// Numbers as the bytes of a JavaScript typed array. They are single precision where that loses
// nothing, or, unless `exact`, nothing that a chart could show.
Json packed_column(std::span<const double> values, bool exact = false) {
  if (!fits_floats(values, exact)) {
    return {{"bytes", sizeof(double)}, {"base64", to_base64(std::as_bytes(values))}};
  }
  const std::vector<float> floats(values.begin(), values.end());
  return {{"bytes", sizeof(float)}, {"base64", to_base64(std::as_bytes(std::span(floats)))}};
}

template <class ValueAt>
Json column_over(const Rows& rows, ValueAt value_at, bool exact = false) {
  std::vector<double> values;
  values.reserve(rows.size());
  for (const std::size_t row : rows) values.push_back(value_at(row));
  return packed_column(values, exact);
}

Json column_data(const SignalSeries& signal, const Trace& trace, const Rows& rows) {
  Json columns = {
      {"value",
       column_over(rows, [&](auto row) { return signal.values[row].value_or(not_logged); })},
      {"expected", column_over(rows, [&](auto row) { return trace.expected[row]; })},
      {"limit", column_over(rows, [&](auto row) { return trace.limit[row]; })}};
  if (signal.ranks.size() < 2) return columns;
  const auto over_ranks = [&](double (*choose)(double, double)) {
    return column_over(rows, [&](auto row) {
      double chosen = not_logged;
      for (const Column& rank : signal.ranks)
        chosen = choose(chosen, rank[row].value_or(not_logged));
      return chosen;
    });
  };
  columns["lowest_rank"] = over_ranks(std::fmin);
  columns["highest_rank"] = over_ranks(std::fmax);
  return columns;
}

// Each begins with its place among `rows`. An event of the weights is marked on the first signal.
Json event_data(const Series& series, const std::string& signal, const Replay& replay,
                const Rows& rows) {
  Json events = Json::array();
  if (rows.empty()) return events;
  for (auto logged = std::ranges::lower_bound(replay.events, rows.front(), {}, &LoggedEvent::row);
       logged != replay.events.end() && logged->row <= rows.back(); ++logged) {
    const Event& event = logged->event;
    const auto place = std::ranges::lower_bound(rows, logged->row);
    const bool is_of_weights = event.signal == weights_name && signal == series.signals[0].name;
    if ((event.signal != signal && !is_of_weights) || *place != logged->row) continue;
    const bool names_ranks = series.ranks() > 1 || (logged->is_recorded && !event.host.empty());
    events.push_back({place - rows.begin(), to_string(event.kind), action_name(*logged),
                      json_number(event.value), json_number(event.expected),
                      json_number(event.limit), names_ranks ? name_ranks(event.ranks) : "",
                      logged->remark});
  }
  return events;
}

// A value that few rows have, as pairs of a place among `rows` and that value.
Json sparse_data(const std::vector<double>& column, const Rows& rows) {
  Json pairs = Json::array();
  for (std::size_t place = 0; place < rows.size(); ++place) {
    if (std::isfinite(column[rows[place]])) pairs.push_back({place, column[rows[place]]});
  }
  return pairs;
}

// The cap in force at each row of the series, while it was run.
std::vector<double> caps_of(const Series& series) {
  const OwnRun& run = *series.own;
  std::vector<double> caps;
  Exclusions so_far;
  std::size_t returns = 0;
  for (std::size_t row = 0; row < series.rows(); ++row) {
    const std::size_t end =
        returns < run.returns.size() ? run.returns[returns].line : run.exclusions().lines().size();
    while (so_far.lines().size() < end) so_far.add(run.exclusions().lines()[so_far.lines().size()]);
    caps.push_back(so_far.cap_at(series.steps[row]).value_or(not_logged));
    if (returns < run.returns.size() && run.returns[returns].row == row) ++returns;
  }
  return caps;
}

class TrackPacker {
 public:
  TrackPacker(const Series& series, const Replay& replay) : series_(series), replay_(replay) {
    for (std::size_t i = 0; i < series.signals.size(); ++i) {
      const SignalSeries& signal = series.signals[i];
      const auto is_logged = [](const auto& value) { return value.has_value(); };
      if (!signal.ranks.empty() || std::ranges::any_of(signal.values, is_logged))
        drawn_.push_back(i);
    }
    const auto is_a_number = [](double value) { return !std::isnan(value); };
    // A rate that the guard never touched tells nothing about it.
    if (series.own && std::ranges::any_of((*series.own)[Aside::scheduled_rate], is_a_number)) {
      caps_ = caps_of(series);
    }
  }

  Json names() const {
    Json names = Json::array();
    for (const std::size_t i : drawn_) names.push_back(printable(series_.signals[i].name));
    return names;
  }

  Json pack(const Rows& rows) const {
    const auto step_at = [&](auto row) { return static_cast<double>(series_.steps[row]); };
    Json track = {{"steps", column_over(rows, step_at, true)}, {"signals", Json::array()}};
    for (const std::size_t i : drawn_) {
      const SignalSeries& signal = series_.signals[i];
      track["signals"].push_back({{"columns", column_data(signal, replay_.traces[i], rows)},
                                  {"events", event_data(series_, signal.name, replay_, rows)}});
    }
    if (!series_.own) return track;
    const OwnRun& run = *series_.own;
    track["validation"] = sparse_data(run[Aside::validation], rows);
    track["probe"] = sparse_data(run[Aside::probe], rows);
    track["older_probe"] = sparse_data(run[Aside::older_probe], rows);
    if (caps_.empty()) return track;
    const auto scheduled_at = [&](auto row) {
      const double scheduled = run[Aside::scheduled_rate][row];
      return std::isnan(scheduled) ? run[Aside::rate][row] : scheduled;
    };
    track["rates"] = {
        {"applied", column_over(rows, [&](auto row) { return run[Aside::rate][row]; })},
        {"scheduled", column_over(rows, scheduled_at)},
        {"cap", column_over(rows, [&](auto row) { return caps_[row]; })}};
    return track;
  }

 private:
  const Series& series_;
  const Replay& replay_;
  std::vector<std::size_t> drawn_;
  std::vector<double> caps_;
};

}  // namespace

// A row whose first cell is empty belongs to the one above it.
Json table_data(const Table& table) {
  Json columns = Json::array();
  for (const TableColumn& column : table.columns) {
    columns.push_back({{"title", column.title}, {"numeric", column.numeric}});
  }
  Json groups = Json::array();
  for (const Cells& cells : table.rows) {
    if (groups.empty() || !cells.front().empty()) groups.push_back({{"rows", Json::array()}});
    Json& row = groups.back()["rows"].emplace_back();
    for (const std::string& cell : cells) row.push_back(printable(cell));
  }
  return {{"columns", std::move(columns)}, {"groups", std::move(groups)}};
}

Json run_data(const Series& series, const Replay& replay) {
  const Histories histories = histories_of(series);
  const TrackPacker packer(series, replay);
  Json abandoned = Json::array();
  for (const Rows& rows : histories.abandoned) abandoned.push_back(packer.pack(rows));

  // Steps that come twice cannot be an axis, so a log with restarts is laid out by row.
  const Rows restarts = series.own ? Rows() : series.restarts;
  const auto on_the_axis = [&](std::size_t event) {
    const std::size_t row = replay.events[event].row;
    return restarts.empty() ? series.steps[row] : static_cast<std::int64_t>(row);
  };
  Json incidents = table_data(event_table(series, replay, false));
  for (std::size_t i = 0; i < replay.incidents.size(); ++i) {
    incidents["groups"][i]["first"] = on_the_axis(replay.incidents[i].first);
    incidents["groups"][i]["last"] = on_the_axis(replay.incidents[i].last);
  }
  return {{"name", printable(series.name)},
          {"summary", replay_summary(series, replay)},
          {"unit", series.unit()},
          {"restarts", restarts},
          {"signals", packer.names()},
          {"kept", packer.pack(histories.kept)},
          {"abandoned", std::move(abandoned)},
          {"incidents", std::move(incidents)}};
}

}  // namespace spikeguard::analysis
