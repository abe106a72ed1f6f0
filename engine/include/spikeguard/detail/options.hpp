#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/options.hpp"

// The options as JSON, their rules, and the signals that they name.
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

std::vector<Signal> signals_of(const GuardOptions& options);

/// Throws InputError that names the field, its value and the rule.
void validate(const GuardOptions& options);

/// Everything that an options file can hold, with its version:
///
///     {"version": 1, "loss": {"window": 1024, "threshold": 6, "on_spike": "skip", ...},
///      "grad_norm": {...}, "signals": {"accuracy": {...}}, "on_non_finite_gradient": "skip",
///      "max_grad_norm": null, "lookback": 0, "budget": {...}, "rollback": {...}}
Json options_to_json(const GuardOptions& options);
/// Overrides `options` with the fields that are there, then validates. Unknown keys are refused.
/// Also takes "watch", and "preset": "lightning" and "on_spike", which apply before the others.
void read_options(const Json& json, GuardOptions& options);

/// Throw InputError that lists the allowed names.
Action parse_action(std::string_view name);
Cause parse_cause(std::string_view name);
EventKind parse_event_kind(std::string_view name);

/// What `GuardOptions::load` reads.
std::string options_file_text(const GuardOptions& options);

inline constexpr int largest_window = 1'000'000;

/// What to multiply a value by, so that larger is worse.
constexpr double worse_direction(Mode mode) { return mode == Mode::min ? 1 : -1; }

/// Throws InputError that names the field (after `prefix`, such as "loss."), its value and the
/// rule.
void validate(const DetectorOptions& options, std::string_view prefix = {});

/// The options as the fields of a signal in an options file.
Json detector_options_to_json(const DetectorOptions& options);
/// Overrides `options` with the fields that are there, and leaves other keys alone. A change of
/// `rule` first brings that rule's defaults.
void read_detector_options(const Fields& fields, DetectorOptions& options);

/// The setting that would have let a value pass, such as "loss.threshold 9.4". Empty beyond twice
/// the present one, where following it would switch the guard off.
std::string lenient_option(const DetectorOptions& options, std::string_view prefix,
                           const Judgement& judgement);

}  // namespace spikeguard
