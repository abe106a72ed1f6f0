// A tuning as JSON, as an options file, as a table and in sentences.

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "tune/search.hpp"

namespace spikeguard::analysis {
namespace {

std::string_view evidence_name(Evidence evidence) {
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
          {"evidence", evidence_name(signal.evidence)},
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

// False alarms per 10,000 steps.
double alarm_rate(double alarms, std::size_t steps) {
  return 1e4 * alarms / static_cast<double>(steps);
}

std::string spike_size(const Setting& setting) {
  std::string text = fmt::format("{:.3g}", setting.spike);
  // Around zero, a share of the level means nothing.
  if (setting.spike_share < 100) text += fmt::format(" ({:.1f}%)", 100 * setting.spike_share);
  return text;
}

Cells setting_cells(const SignalTuning& signal, std::size_t index) {
  const Setting& setting = signal.settings[index];
  Cells cells = {std::to_string(setting.window), fmt::format("{:g}", setting.threshold),
                 spike_size(setting),
                 fmt::format("{:.1f}", alarm_rate(setting.fitted_alarms, signal.fitted_steps)),
                 fmt::format("{:.1f}", alarm_rate(setting.held_out_alarms, signal.held_out_steps))};
  if (!setting.caught.empty()) {
    cells.push_back(
        fmt::format("{} of {}", std::ranges::count(setting.caught, true), setting.caught.size()));
  }
  cells.emplace_back(index == signal.chosen   ? "<- chosen"
                     : index == signal.before ? "(before)"
                                              : "");
  return cells;
}

// The settings of the chosen window whose thresholds are nearest to some multiples of the chosen.
std::set<std::size_t> around_the_choice(const SignalTuning& signal) {
  const Setting& chosen = signal.settings[signal.chosen];
  std::set<std::size_t> indices;
  for (const double factor : {0.33, 0.5, 0.67, 0.85, 1.0, 1.2, 1.5, 2.0, 4.0}) {
    const auto distance = [&](const Setting& setting) {
      return std::pair(setting.window != chosen.window,
                       std::abs(std::log(setting.threshold / (factor * chosen.threshold))));
    };
    const auto nearest = std::ranges::min_element(signal.settings, {}, distance);
    indices.insert(static_cast<std::size_t>(nearest - signal.settings.begin()));
  }
  return indices;
}

// What even a short log can show: how much room the chosen threshold has on each side.
std::string quiet_band(const SignalTuning& signal) {
  const std::vector<Setting>& all = signal.settings;
  const Setting& chosen = all[signal.chosen];
  const auto is_as_good = [&](const Setting& other) {
    return other.window == chosen.window && other.fitted_alarms + other.held_out_alarms == 0 &&
           std::ranges::equal(chosen.caught, other.caught, std::less_equal{});
  };
  std::size_t low = signal.chosen;
  std::size_t high = signal.chosen;
  while (low > 0 && is_as_good(all[low - 1])) --low;
  while (high + 1 < all.size() && is_as_good(all[high + 1])) ++high;
  const std::string quiet =
      "flag none of the " + counted(signal.fitted_steps + signal.held_out_steps, "healthy step");
  const auto caught = std::ranges::count(chosen.caught, true);
  if (caught == 0) return fmt::format("Thresholds from {:g} up {}.", all[low].threshold, quiet);
  return fmt::format("Thresholds from {:g} to {:g} catch {} and {}.", all[low].threshold,
                     all[high].threshold, counted(caught, "known fault"), quiet);
}

bool is_the_default(const Setting& setting) {
  const DetectorOptions defaults;
  return setting.window == defaults.window && setting.threshold == defaults.threshold;
}

// Why the choice for one signal beats what it had.
std::string gain_of(const SignalTuning& signal) {
  const Setting& chosen = signal.settings[signal.chosen];
  const Setting& before = signal.settings[signal.before];
  const auto caught = [](const Setting& setting) {
    return std::ranges::count(setting.caught, true);
  };
  if (caught(chosen) > caught(before)) {
    return fmt::format("catches {} in place of {}", counted(caught(chosen), "known fault"),
                       caught(before));
  }
  const auto alarms = [](const Setting& each) { return each.fitted_alarms + each.held_out_alarms; };
  if (alarms(chosen) < alarms(before)) {
    return fmt::format("flags {} in place of {:.0f}",
                       counted(std::llround(alarms(chosen)), "healthy step"), alarms(before));
  }
  return fmt::format("sees spikes from {:.3g} up in place of {:.3g}", chosen.spike, before.spike);
}

}  // namespace

bool improves(const Tuning& tuning) {
  return std::ranges::any_of(tuning.signals,
                             [](const SignalTuning& each) { return each.chosen != each.before; });
}

std::string tuning_verdict(const Tuning& tuning) {
  const bool had_defaults = std::ranges::all_of(tuning.signals, [](const SignalTuning& each) {
    return is_the_default(each.settings[each.before]);
  });
  const char* before = had_defaults ? "the defaults" : "the present settings";
  if (!improves(tuning)) return fmt::format("Nothing beats {} here, so keep them.", before);
  std::string text = fmt::format("This beats {}.", before);
  for (const SignalTuning& signal : tuning.signals) {
    text +=
        fmt::format(" For {}, {}.", printable(signal.signal),
                    signal.chosen == signal.before ? "the setting stays" : "it " + gain_of(signal));
  }
  return text;
}

std::string replayed_summary(const Tuning& tuning) {
  std::string text = fmt::format("Replayed with these options, the {} {}{}.",
                                 counted(tuning.rows, "step gives", "steps give"),
                                 counted(tuning.replayed_alarms, "false alarm"),
                                 tuning.bad.empty() ? "" : ", beside the events at known faults");
  if (tuning.replayed_alarms == 0) return text;
  const std::string count =
      tuning.replayed_actions > 0 ? with_commas(tuning.replayed_actions) : "none";
  if (tuning.options.recover) {
    return fmt::format(
        "{} The guard would experiment on {} of them, and a log alone cannot tell what "
        "it would find.",
        text, count);
  }
  return fmt::format(
      "{} The guard would skip, clip or stop at {} of the false alarms, and train on any others.",
      text, count);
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
          {"replayed_actions", tuning.replayed_actions},
          {"improves", improves(tuning)},
          {"bad", std::move(bad)},
          {"warnings", tuning.warnings},
          {"signals", std::move(signals)}};
}

std::string tuned_options_text(const Tuning& tuning) {
  return dump_json(tuned_options_json(tuning), 2) + '\n';
}

Table trade_off_table(const SignalTuning& signal) {
  constexpr std::size_t most_windows = 8;
  const Setting& chosen = signal.settings[signal.chosen];
  Table table{.columns = {{"window", true},
                          {"threshold", true},
                          {"smallest spike", true},
                          {"alarms/10k fitted", true},
                          {"held out", true}}};
  if (!chosen.caught.empty()) table.columns.push_back({"faults caught", true});
  table.columns.emplace_back();

  std::set<std::size_t> near = around_the_choice(signal);
  std::set<std::size_t> others;
  (signal.settings[signal.before].window == chosen.window ? near : others).insert(signal.before);
  std::set<int> windows;
  for (const Setting& setting : signal.settings) windows.insert(setting.window);
  windows.erase(chosen.window);
  // Where the choice stayed put, the windows were not compared.
  if (allowed_alarms(signal, signal.fitted_steps + signal.held_out_steps) >= 1) {
    std::size_t place = 0;
    for (const int window : windows) {
      if (place++ % (1 + windows.size() / most_windows) != 0) continue;
      others.insert(best_with_window(signal, window));
    }
  }
  for (const std::size_t index : near) table.rows.push_back(setting_cells(signal, index));
  if (!others.empty()) table.rows.push_back({"other windows:"});
  for (const std::size_t index : others) table.rows.push_back(setting_cells(signal, index));
  return table;
}

std::string choice_summary(const SignalTuning& signal) {
  const Setting& chosen = signal.settings[signal.chosen];
  const std::string choice =
      fmt::format("window {}, threshold {:g}. The smallest spike that it flags is {}.",
                  chosen.window, chosen.threshold, spike_size(chosen));
  const bool checked = signal.evidence == Evidence::confirmed;
  const double alarms = chosen.held_out_alarms + (checked ? 0 : chosen.fitted_alarms);
  const std::size_t steps = signal.held_out_steps + (checked ? 0 : signal.fitted_steps);
  if (signal.evidence == Evidence::too_short && alarms == 0) {
    return choice + " " + quiet_band(signal);
  }
  return fmt::format("{} It raises {:.1f} false alarms per 10,000 (budget {:.3g}) in the {} {}.",
                     choice, alarm_rate(alarms, steps), signal.budget, with_commas(steps),
                     checked ? "steps that it was not fitted on" : "steps that it was chosen on");
}

}  // namespace spikeguard::analysis
