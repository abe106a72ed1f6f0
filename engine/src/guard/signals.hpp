#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/options.hpp"

namespace spikeguard {

/// Signals are numbered: these two, then GuardOptions::signals by name.
inline constexpr std::size_t loss_signal = 0;
inline constexpr std::size_t grad_norm_signal = 1;

inline constexpr std::string_view loss_name = "loss";
inline constexpr std::string_view grad_norm_name = "grad_norm";
/// No detector watches the weights; the name only marks the event that they are not finite.
inline constexpr std::string_view weights_name = "weights";

struct Signal {
  std::string name;
  /// What stands before its options' names, such as "signals.accuracy.".
  std::string prefix;
  SignalOptions options;
};

inline std::vector<Signal> signals_of(const GuardOptions& options) {
  std::vector<Signal> signals{{std::string(loss_name), "loss.", options.loss},
                              {std::string(grad_norm_name), "grad_norm.", options.grad_norm}};
  for (const auto& [name, signal] : options.signals) {
    signals.push_back({name, "signals." + name + ".", signal});
  }
  return signals;
}

/// Whether any signal or policy names `rollback`.
inline bool asks_for_rollback(const GuardOptions& options) {
  return options.on_non_finite_gradient == Action::rollback ||
         std::ranges::any_of(signals_of(options), [](const Signal& signal) {
           const SignalOptions& actions = signal.options;
           return actions.on_spike == Action::rollback || actions.on_drift == Action::rollback ||
                  actions.on_level_shift == Action::rollback;
         });
}

}  // namespace spikeguard
