#include "analysis/results_json.hpp"

#include <algorithm>
#include <utility>

#include "analysis/tune_warnings.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard::analysis {
namespace {

Json setting_json(const Setting& setting) {
  return {{"window", setting.window},
          {"threshold", setting.threshold},
          {"spike", json_number(setting.spike)},
          {"spike_share", json_number(setting.spike_share)},
          {"fitted_alarms", setting.fitted_alarms},
          {"held_out_alarms", setting.held_out_alarms},
          {"caught", std::ranges::count(setting.caught, true)}};
}

Json signal_tuning_json(const SignalTuning& signal) {
  Json settings = Json::array();
  for (const Setting& setting : signal.settings) settings.push_back(setting_json(setting));
  return {{"signal", signal.signal},
          {"budget", signal.budget},
          {"evidence", to_string(signal.evidence)},
          {"fitted_steps", signal.fitted_steps},
          {"held_out_steps", signal.held_out_steps},
          {"chosen", setting_json(signal.settings[signal.chosen])},
          {"before", setting_json(signal.settings[signal.before])},
          {"settings", std::move(settings)}};
}

Json without_defaults(const Json& options, const Json& defaults) {
  Json kept = Json::object();
  for (const auto& [key, value] : options.items()) {
    const auto same_key = defaults.find(key);
    if (same_key != defaults.end() && *same_key == value) continue;
    const bool nested = same_key != defaults.end() && value.is_object() && same_key->is_object();
    kept[key] = nested ? without_defaults(value, *same_key) : value;
  }
  return kept;
}

}  // namespace

std::string_view to_string(Evidence evidence) {
  switch (evidence) {
    case Evidence::confirmed:
      return "confirmed";
    case Evidence::refitted:
      return "refitted";
    case Evidence::too_short:
      return "too_short";
    case Evidence::over_budget:
      break;
  }
  return "over_budget";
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
  return json;
}

Json incident_json(const Incident& incident, const Replay& replay) {
  const BatchRange steps = steps_of(incident, replay);
  return {{"first_step", steps.first},     {"last_step", steps.last},
          {"first_event", incident.first}, {"last_event", incident.last},
          {"worst_event", incident.worst}, {"action", to_string(incident.action)}};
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

Json tuned_options_json(const Tuning& tuning) {
  const Json all = options_to_json(tuning.options);
  Json file = {{"version", all.at("version")}};
  for (const SignalTuning& signal : tuning.signals) {
    const bool built_in = !tuning.options.signals.contains(signal.signal);
    const Setting& chosen = signal.settings[signal.chosen];
    (built_in ? file : file["signals"])[signal.signal] = {{"window", chosen.window},
                                                          {"threshold", chosen.threshold}};
  }
  GuardOptions defaults;
  for (const auto& [name, signal] : tuning.options.signals) {
    defaults.signals[name] = {};
    if (!file["signals"].contains(name)) file["signals"][name] = Json::object();
  }
  file.update(without_defaults(all, options_to_json(defaults)), true);
  return file;
}

Json tuning_json(const Tuning& tuning) {
  Json signals = Json::array();
  for (const SignalTuning& signal : tuning.signals) signals.push_back(signal_tuning_json(signal));
  Json bad = Json::array();
  for (std::size_t i = 0; i < tuning.bad.size(); ++i) {
    bad.push_back({{"log", tuning.bad[i].log.value_or(0)},
                   {"first_step", tuning.bad[i].steps.first},
                   {"last_step", tuning.bad[i].steps.last},
                   {"caught", is_caught(tuning, i)}});
  }
  return {{"version", output_version},
          {"options", tuned_options_json(tuning)},
          {"ranks", tuning.ranks},
          {"rows", tuning.rows},
          {"replayed_alarms", tuning.replayed_alarms},
          {"bad", std::move(bad)},
          {"warnings", tuning.warnings},
          {"signals", std::move(signals)}};
}

}  // namespace spikeguard::analysis
