#include "analysis/tune_warnings.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "analysis/choose.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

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
  if (allowed_alarms(signal, steps) >= 1) return text + " The choice was fitted on all steps.";
  return text +
         " So the present setting stays, unless it raises false alarms or misses a known fault "
         "here.";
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
      if (worst > 0) found.emplace_back(-worst, BadSteps{log, steps_of(incident, before[log])});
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

std::string name_steps(const BadSteps& bad, std::span<const Series> logs) {
  const Series& log = logs[bad.log.value_or(0)];
  std::string text = fmt::format(
      "{} {}", bad.steps.first == bad.steps.last ? log.unit() : log.units(), name_range(bad.steps));
  if (bad.log && logs.size() > 1) text += " of " + printable(log.name);
  return text;
}

BatchRange steps_of(const Incident& incident, const Replay& replay) {
  return {replay.events[incident.first].event.batch, replay.events[incident.last].event.batch};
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
