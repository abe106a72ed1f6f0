// Which setting to take, and where the user should not trust that choice.

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "spikeguard/detail/text.hpp"
#include "tune/search.hpp"

namespace spikeguard::analysis {
namespace {

// By how much another setting must lower the smallest spike to be worth a change.
constexpr double least_gain = 0.1;

// A limit that k of n steps passed is passed by about (k + 1) / n of future ones. The square root
// allows for having picked the luckiest of many settings.
double cautious_count(double alarms) { return alarms + 1 + std::sqrt(alarms); }

std::size_t best_setting(const SignalTuning& signal, const std::vector<bool>& wanted,
                         bool with_held_out, std::optional<int> window = {}) {
  const double allowed =
      allowed_alarms(signal, signal.fitted_steps + (with_held_out ? signal.held_out_steps : 0));
  // Such a log can show that a threshold is too low, but never that it is high enough.
  const bool stay_put = allowed < cautious_count(0);
  const Setting& before = signal.settings[signal.before];
  const auto cost = [&](const Setting& setting) {
    const double alarms = setting.fitted_alarms + (with_held_out ? setting.held_out_alarms : 0);
    const double excess = stay_put ? alarms : std::max(0.0, cautious_count(alarms) - allowed);
    int missed = 0;
    for (std::size_t i = 0; i < wanted.size(); ++i) missed += wanted[i] && !setting.caught[i];
    const double spike = stay_put ? setting.threshold < before.threshold : setting.spike;
    return std::tuple(window && setting.window != *window, excess, missed, spike,
                      std::abs(std::log(static_cast<double>(setting.window) / before.window)),
                      std::abs(setting.threshold - before.threshold));
  };
  const auto best = std::ranges::min_element(signal.settings, {}, cost);
  // The best of hundreds of settings is a little ahead by luck alone.
  const auto [other_window, excess, missed, spike, window_change, threshold_change] = cost(*best);
  const auto present = cost(before);
  const bool is_as_good = !window && !stay_put && std::get<1>(present) <= excess &&
                          std::get<2>(present) <= missed && spike > (1 - least_gain) * before.spike;
  if (is_as_good) return signal.before;
  return static_cast<std::size_t>(best - signal.settings.begin());
}

std::string evidence_warning(const SignalTuning& signal) {
  const std::size_t steps = signal.fitted_steps + signal.held_out_steps;
  if (signal.evidence == Evidence::refitted) {
    return "the first choice went over the budget on the held-out steps, so this one was fitted "
           "on all steps, and no unseen data backs it.";
  }
  if (signal.evidence == Evidence::over_budget) {
    return "no setting keeps to the budget; this one comes closest.";
  }
  std::string text = "no log is long enough to show that there will be no false alarm at all.";
  if (signal.budget > 0) {
    text = fmt::format(
        "the log is too short to tell: a budget of {:.3g} false alarms per 10,000 takes about "
        "{:.0f} healthy steps to check, and it has {}.",
        signal.budget, 100 * std::ceil(1e2 / signal.budget / held_out_share), steps);
  }
  if (allowed_alarms(signal, steps) >= 1 && signal.chosen != signal.before)
    return text + " The choice was fitted on all steps.";
  return text +
         " So the present setting stays, unless the guard would act on a healthy step with it, or "
         "miss a known fault.";
}

// The incidents that the options before tuning find in the signal's healthy rows, worst first.
std::vector<std::string> worst_outliers(const std::string& signal, std::span<const Series> logs,
                                        const KnownFaults& faults, std::span<const Replay> before) {
  std::vector<std::pair<double, BadSteps>> found;
  for (std::size_t log = 0; log < logs.size(); ++log) {
    for (const Incident& incident : before[log].incidents) {
      double worst = 0;
      for (std::size_t i = incident.first; i <= incident.last; ++i) {
        const LoggedEvent& logged = before[log].events[i];
        if (logged.event.signal != signal || !faults.is_healthy(log, logged.row)) continue;
        worst = std::max(worst, severity(logged.event));
      }
      if (worst > 0) found.emplace_back(-worst, BadSteps{log, before[log].steps_of(incident)});
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<double, BadSteps>::first);
  std::vector<std::string> names;
  for (std::size_t i = 0; i < std::min<std::size_t>(found.size(), 5); ++i) {
    const BadSteps& bad = found[i].second;
    names.push_back((logs.size() > 1 ? printable(logs[*bad.log].name) + ":" : "") +
                    name_range(bad.steps));
  }
  return names;
}

// Signals that have the same weakness share a sentence.
void warn_of_weak_evidence(Tuning& tuning) {
  std::map<std::string, std::vector<std::string>> signals_by_text;
  for (const SignalTuning& signal : tuning.signals) {
    if (signal.evidence == Evidence::confirmed) continue;
    signals_by_text[evidence_warning(signal)].push_back(printable(signal.signal));
  }
  for (const auto& [text, signals] : signals_by_text) {
    tuning.warnings.push_back(fmt::format("{}: {}", fmt::join(signals, ", "), text));
  }
}

void warn_of_missed_faults(Tuning& tuning, std::span<const Series> logs) {
  constexpr std::size_t most_named = 5;
  std::size_t missed = 0;
  for (std::size_t fault = 0; fault < tuning.bad.size(); ++fault) {
    if (is_caught(tuning, fault) || ++missed > most_named) continue;
    tuning.warnings.push_back(
        fmt::format("The fault at {} is missed: no setting within the budget flags it.",
                    name_steps(tuning.bad[fault], logs)));
  }
  if (missed > most_named) {
    tuning.warnings.push_back(fmt::format("{} more faults are missed.", missed - most_named));
  }
}

}  // namespace

double allowed_alarms(const SignalTuning& signal, std::size_t steps) {
  return signal.budget * static_cast<double>(steps) / 1e4;
}

void choose(SignalTuning& signal, const std::vector<bool>& wanted) {
  const double allowed_held_out = allowed_alarms(signal, signal.held_out_steps);
  signal.evidence = allowed_held_out < 1 ? Evidence::too_short : Evidence::confirmed;
  if (signal.evidence == Evidence::confirmed) {
    signal.chosen = best_setting(signal, wanted, false);
    if (signal.settings[signal.chosen].held_out_alarms > allowed_held_out) {
      signal.evidence = Evidence::refitted;
    }
  }
  if (signal.evidence != Evidence::confirmed) signal.chosen = best_setting(signal, wanted, true);

  const Setting& chosen = signal.settings[signal.chosen];
  if (chosen.fitted_alarms + chosen.held_out_alarms >
      allowed_alarms(signal, signal.fitted_steps + signal.held_out_steps)) {
    signal.evidence = Evidence::over_budget;
  }
}

std::size_t best_with_window(const SignalTuning& signal, int window) {
  return best_setting(signal, {}, signal.evidence != Evidence::confirmed, window);
}

bool is_caught(const Tuning& tuning, std::size_t fault) {
  return std::ranges::any_of(tuning.signals, [fault](const SignalTuning& signal) {
    return signal.settings[signal.chosen].caught[fault];
  });
}

std::string name_steps(const BadSteps& bad, std::span<const Series> logs) {
  const Series& log = logs[bad.log.value_or(0)];
  std::string text = fmt::format(
      "{} {}", bad.steps.first == bad.steps.last ? log.unit() : log.units(), name_range(bad.steps));
  if (bad.log && logs.size() > 1) text += " of " + printable(log.name);
  return text;
}

void warn_of_weak_choices(Tuning& tuning, std::span<const Series> logs, const KnownFaults& faults,
                          std::span<const Trial> trials, std::span<const Replay> before) {
  warn_of_weak_evidence(tuning);
  if (tuning.ranks > 1 &&
      std::ranges::any_of(logs, [](const Series& log) { return log.ranks() == 1; })) {
    tuning.warnings.emplace_back(
        "Without each rank's own values (--log-ranks), the logged ones stand in for them. If those "
        "are means over ranks, expect more false alarms than shown.");
  }
  for (std::size_t i = 0; i < trials.size(); ++i) {
    const SignalTuning& signal = tuning.signals[i];
    const auto warn = [&](const std::string& text) {
      tuning.warnings.push_back(printable(signal.signal) + ": " + text);
    };
    const std::size_t steps = signal.fitted_steps + signal.held_out_steps;
    const double ranks_per_column = trials[i].ranks_per_column();
    if (signal.evidence == Evidence::confirmed &&
        allowed_alarms(signal, steps) < ranks_per_column) {
      warn(fmt::format(
          "the log is too short to tell how often one of {} ranks will flag a healthy step.",
          tuning.ranks));
    }
    if (signal.settings[signal.chosen].threshold >=
        1.25 * signal.settings[signal.before].threshold) {
      const std::vector<std::string> outliers = worst_outliers(signal.signal, logs, faults, before);
      if (outliers.empty()) continue;
      warn(
          fmt::format("outliers drive the threshold up. Name those that were real faults, or the "
                      "guard will let their like pass: --bad {}",
                      fmt::join(outliers, logs.size() > 1 ? " --bad " : ",")));
    }
  }
  warn_of_missed_faults(tuning, logs);
}

}  // namespace spikeguard::analysis
