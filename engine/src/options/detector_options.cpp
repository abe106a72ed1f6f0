#include "spikeguard/detail/options.hpp"

#include <cmath>
#include <optional>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {

DetectorOptions DetectorOptions::lightning() {
  return {.window = 10, .warmup = 1, .rtol = 2.0, .rule = Rule::lightning};
}

void validate(const DetectorOptions& options, std::string_view prefix) {
  const auto require = [prefix](bool holds, std::string_view field, double value,
                                std::string_view rule) {
    if (holds) return;
    throw InputError(
        fmt::format("{}{} is {}, but must be {}", printable(prefix), field, value, rule));
  };
  const bool adaptive = options.rule == Rule::adaptive;
  const int smallest_window = adaptive ? 2 : 1;
  require(options.window >= smallest_window && options.window <= largest_window, "window",
          options.window, fmt::format("from {} to {}", smallest_window, largest_window));
  require(std::isfinite(options.threshold) && options.threshold > 0, "threshold", options.threshold,
          "a finite number above 0");
  require(options.warmup >= 0, "warmup", options.warmup, "at least 0");
  for (const auto& [field, tolerance] :
       {std::pair{"atol", options.atol}, std::pair{"rtol", options.rtol}}) {
    if (!tolerance) continue;
    // Lightning takes the size of a negative tolerance.
    require(!std::isnan(*tolerance) && (*tolerance >= 0 || !adaptive), field, *tolerance,
            "a number of at least 0");
  }
}

Json detector_options_to_json(const DetectorOptions& options) {
  const auto number_or_null = [](const std::optional<double>& value) {
    return value ? json_number(*value) : Json();
  };
  return {{"rule", options.rule == Rule::adaptive ? "adaptive" : "lightning"},
          {"window", options.window},
          {"threshold", json_number(options.threshold)},
          {"warmup", options.warmup},
          {"finite_only", options.finite_only},
          {"mode", options.mode == Mode::min ? "min" : "max"},
          {"atol", number_or_null(options.atol)},
          {"rtol", number_or_null(options.rtol)}};
}

void read_detector_options(const Fields& fields, DetectorOptions& options) {
  DetectorOptions read = options;
  if (fields.has("rule")) {
    const std::string name = fields.text("rule");
    if (name != "adaptive" && name != "lightning") fields.refuse("rule", "adaptive or lightning");
    const DetectorOptions defaults =
        name == "adaptive" ? DetectorOptions{} : DetectorOptions::lightning();
    if (defaults.rule != read.rule) {
      read = defaults;
      read.mode = options.mode;  // The good direction belongs to the signal, not to the rule.
    }
  }
  if (fields.has("mode")) {
    const std::string name = fields.text("mode");
    if (name != "min" && name != "max") fields.refuse("mode", "min or max");
    read.mode = name == "min" ? Mode::min : Mode::max;
  }
  fields.read("window", read.window);
  fields.read("threshold", read.threshold);
  fields.read("warmup", read.warmup);
  fields.read("finite_only", read.finite_only);
  fields.read("atol", read.atol);
  fields.read("rtol", read.rtol);
  options = read;
}

std::string lenient_option(const DetectorOptions& options, std::string_view prefix,
                           const Judgement& judgement) {
  const bool adaptive = options.rule == Rule::adaptive;
  const double present = adaptive ? options.threshold : std::abs(options.rtol.value_or(0));
  if (judgement.event == EventKind::non_finite || !std::isnormal(judgement.score) ||
      judgement.score > 2 * present) {
    return {};
  }
  // Rounding to three digits takes off at most 0.5%.
  return fmt::format("{}{} {:.3g}", printable(prefix), adaptive ? "threshold" : "rtol",
                     judgement.score * 1.0051);
}

}  // namespace spikeguard
