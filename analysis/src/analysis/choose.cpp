#include "analysis/choose.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>

namespace spikeguard::analysis {
namespace {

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
  return static_cast<std::size_t>(best - signal.settings.begin());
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

}  // namespace spikeguard::analysis
