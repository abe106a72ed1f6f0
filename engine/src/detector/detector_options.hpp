#pragma once

#include <string>
#include <string_view>

#include "spikeguard/detector.hpp"
#include "support/json.hpp"

namespace spikeguard {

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

/// The end of an event's sentence: which option would have let `value` pass, such as
/// "loss.threshold 9.4 would have let it pass".
std::string remedy(const DetectorOptions& options, std::string_view prefix, double value,
                   const Judgement& judgement);

}  // namespace spikeguard
