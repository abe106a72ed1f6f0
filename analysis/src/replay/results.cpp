// A replay as JSON, as a table and in a sentence.

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>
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

bool sent_the_run_back(const LoggedEvent& logged) {
  return logged.event.action >= Action::rollback && !logged.remark.empty();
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
                      {"action", false, 8},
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
       std::string(action_name(logged)), last_cell});
  if (!logged.remark.empty()) table.rows.push_back({"", "", logged.remark});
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
        !is_first_stop(replay, incident, i) && !sent_the_run_back(replay.events[i])) {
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

std::string_view action_name(const LoggedEvent& logged) {
  if (logged.is_undecided) return "experiment";
  if (logged.event.transient) return "rerun";
  return logged.event.dropped_samples > 0 ? "drop" : to_string(logged.event.action);
}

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
  if (event.cause) json["cause"] = to_string(*event.cause);
  if (event.dropped_samples > 0) json["dropped_samples"] = event.dropped_samples;
  if (event.transient) json["transient"] = true;
  if (logged.is_recorded) json["recorded"] = true;
  if (logged.is_undecided) json["undecided"] = true;
  return json;
}

Json replay_json(const Series& series, const Replay& replay) {
  Json signals = Json::array();
  for (const SignalSeries& signal : series.signals) signals.push_back(signal.name);
  Json events = Json::array();
  const std::vector<std::size_t> kept = histories_of(series).kept;
  for (const LoggedEvent& logged : replay.events) {
    events.push_back(event_json(logged));
    if (!std::ranges::binary_search(kept, logged.row)) events.back()["abandoned"] = true;
  }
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
  if (series.own && !series.own->returns.empty()) {
    text += fmt::format(
        ", with those that it abandoned in going back {}",
        series.own->returns.size() == 1 ? "once" : counted(series.own->returns.size(), "time"));
  } else if (!series.restarts.empty()) {
    text += " with " + counted(series.restarts.size(), "restart");
  }
  if (replay.events.empty()) return text + ": no events.";

  // Each row counts once, under its strongest action.
  using Strength = std::tuple<bool, Action, std::string_view>;
  std::map<Strength, std::size_t, std::greater<>> rows_by_action;
  Strength strongest;
  for (std::size_t i = 0; i < replay.events.size(); ++i) {
    const LoggedEvent& logged = replay.events[i];
    const Action action = logged.is_undecided ? Action::observe : logged.event.action;
    strongest = std::max(strongest, {logged.is_undecided, action, action_name(logged)});
    if (i + 1 < replay.events.size() && replay.events[i + 1].row == logged.row) continue;
    ++rows_by_action[std::exchange(strongest, {})];
  }
  std::vector<std::string> actions;
  actions.reserve(rows_by_action.size());
  for (const auto& [strength, rows] : rows_by_action) {
    actions.push_back(fmt::format("{} {}", std::get<2>(strength), with_commas(rows)));
  }
  const bool is_undecided = std::get<0>(rows_by_action.begin()->first);
  const std::size_t flagged = replay.flagged_rows();
  const std::string recurring =
      replay.recurring_rows.empty()
          ? ""
          : fmt::format(" Taken for data, as high values that keep coming back: {}.",
                        counted(replay.recurring_rows.size(), series.unit(), series.units()));
  return fmt::format(
      "{}: {} flagged ({:.1f} per 10,000) in {}. Actions: {}.{}{}", text, with_commas(flagged),
      1e4 * static_cast<double>(flagged) / static_cast<double>(series.rows()),
      counted(replay.incidents.size(), "incident"), fmt::join(actions, ", "), recurring,
      is_undecided
          ? " Where the action is an experiment, a log alone cannot tell whether the guard "
            "would have trained on, dropped samples or gone back."
          : "");
}

}  // namespace spikeguard::analysis
