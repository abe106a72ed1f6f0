// A replay as JSON, as a table and in a sentence.

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "analysis/replay.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

Json incident_json(const Incident& incident, const Replay& replay) {
  const BatchRange steps = replay.steps_of(incident);
  return {{"first_step", steps.first},     {"last_step", steps.last},
          {"first_event", incident.first}, {"last_event", incident.last},
          {"worst_event", incident.worst}, {"action", to_string(incident.action)}};
}

bool is_first_stop(const Replay& replay, std::size_t incident, std::size_t event) {
  if (replay.events[event].stop_reason.empty()) return false;
  while (event > replay.incidents[incident].first) {
    if (!replay.events[--event].stop_reason.empty()) return false;
  }
  return true;
}

Table empty_event_table(const Series& series) {
  std::size_t longest_name = 0;
  for (const SignalSeries& signal : series.signals) {
    longest_name = std::max(longest_name, signal.name.size());
  }
  return {.columns = {{"incident", true},
                      {series.unit(), true, 7},
                      {"signal", false, longest_name},
                      {"kind", false, 11},
                      {"value", true, 9},
                      {"expected", true, 9},
                      {"limit", true, 9},
                      {"action", false, 7},
                      {series.ranks() > 1 ? "ranks" : ""}}};
}

// Under the event goes the first reason in its incident for the guard to stop.
void add_event(Table& table, const Replay& replay, std::size_t incident, std::size_t event) {
  const LoggedEvent& logged = replay.events[event];
  const Event& what = logged.event;
  std::string last_cell = table.columns.back().title.empty() ? "" : rank_list(what) + "  ";
  if (what.since_batch != what.batch) last_cell += fmt::format("since {}", what.since_batch);
  table.rows.push_back(
      {event == replay.incidents[incident].first ? std::to_string(incident + 1) : "",
       std::to_string(what.batch), what.signal, std::string(to_string(what.kind)),
       short_number(what.value), number_or_dash(what.expected), number_or_dash(what.limit),
       std::string(to_string(what.action)), last_cell});
  if (is_first_stop(replay, incident, event)) {
    table.rows.push_back({"", "", "The guard would have stopped here: " + logged.stop_reason});
  }
}

void add_incident(Table& table, const Replay& replay, std::size_t incident, bool all) {
  constexpr std::size_t most_shown = 8;
  constexpr std::size_t start_shown = 4;
  const Incident& group = replay.incidents[incident];
  all = all || group.last - group.first < most_shown;
  std::size_t left_out = 0;
  for (std::size_t i = group.first; i <= group.last; ++i) {
    if (!all && i >= group.first + start_shown && i != group.worst && i != group.last &&
        !is_first_stop(replay, incident, i)) {
      ++left_out;
      continue;
    }
    if (left_out > 0) {
      table.rows.push_back({"", "", fmt::format("... {} more (--all shows them)", left_out)});
    }
    left_out = 0;
    add_event(table, replay, incident, i);
  }
}

}  // namespace

Json event_json(const LoggedEvent& logged) {
  const Event& event = logged.event;
  Json json = {{"row", logged.row},
               {"step", event.batch},
               {"signal", event.signal},
               {"kind", to_string(event.kind)},
               {"action", to_string(event.action)},
               {"value", json_number(event.value)},
               {"expected", json_number(event.expected)},
               {"limit", json_number(event.limit)},
               {"ranks", event.ranks},
               {"since_step", event.since_batch},
               {"remedy", event.remedy}};
  if (!logged.stop_reason.empty()) json["stop_reason"] = logged.stop_reason;
  return json;
}

Json replay_json(const Series& series, const Replay& replay) {
  Json signals = Json::array();
  for (const SignalSeries& signal : series.signals) signals.push_back(signal.name);
  Json events = Json::array();
  for (const LoggedEvent& logged : replay.events) events.push_back(event_json(logged));
  Json incidents = Json::array();
  for (const Incident& incident : replay.incidents) {
    incidents.push_back(incident_json(incident, replay));
  }
  return {{"version", output_version},        {"rows", series.rows()},
          {"ranks", series.ranks()},          {"signals", std::move(signals)},
          {"restarts", series.restarts},      {"events", std::move(events)},
          {"incidents", std::move(incidents)}};
}

Table event_table(const Series& series, const Replay& replay, bool all) {
  Table table = empty_event_table(series);
  for (std::size_t i = 0; i < replay.incidents.size(); ++i) add_incident(table, replay, i, all);
  return table;
}

Table newest_events(const Series& series, const Replay& replay, std::size_t first) {
  Table table = empty_event_table(series);
  for (std::size_t i = first; i < replay.events.size(); ++i) {
    add_event(table, replay, replay.incidents.size() - 1, i);
  }
  return table;
}

std::string replay_summary(const Series& series, const Replay& replay) {
  std::string text = counted(series.rows(), series.unit(), series.units());
  if (series.ranks() > 1) text += fmt::format(" on {} ranks", series.ranks());
  if (!series.restarts.empty()) text += " with " + counted(series.restarts.size(), "restart");
  if (replay.events.empty()) return text + ": no events.";

  std::map<Action, std::size_t> rows_by_action;
  Action strongest = Action::observe;
  for (std::size_t i = 0; i < replay.events.size(); ++i) {
    strongest = std::max(strongest, replay.events[i].event.action);
    if (i + 1 < replay.events.size() && replay.events[i + 1].row == replay.events[i].row) continue;
    ++rows_by_action[std::exchange(strongest, Action::observe)];
  }
  std::vector<std::string> actions;
  for (const auto& [action, rows] : rows_by_action) {
    actions.insert(actions.begin(), fmt::format("{} {}", to_string(action), with_commas(rows)));
  }
  const std::size_t flagged = replay.flagged_rows();
  const std::string recurring =
      replay.recurring_rows.empty()
          ? ""
          : fmt::format(" Taken for data, as high values that keep coming back: {}.",
                        counted(replay.recurring_rows.size(), series.unit(), series.units()));
  return fmt::format(
      "{}: {} flagged ({:.1f} per 10,000) in {}. Actions: {}.{}", text, with_commas(flagged),
      1e4 * static_cast<double>(flagged) / static_cast<double>(series.rows()),
      counted(replay.incidents.size(), "incident"), fmt::join(actions, ", "), recurring);
}

}  // namespace spikeguard::analysis
