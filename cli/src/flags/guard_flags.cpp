#include "flags/guard_flags.hpp"

#include <fmt/format.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

Mode mode_from_flag(const std::string& name) {
  if (name == "min") return Mode::min;
  if (name == "max") return Mode::max;
  throw InputError(fmt::format("--mode is '{}', but must be min or max", excerpt(name)));
}

}  // namespace

GuardOptions GuardFlags::options(const std::vector<std::string>& signals) const {
  if (preset && *preset != "lightning") {
    throw InputError(
        fmt::format("--preset is '{}', but the only preset is lightning", excerpt(*preset)));
  }
  GuardOptions result = preset ? GuardOptions::lightning() : GuardOptions{};
  if (config) result.load(*config);
  for (const std::string& name : signals) result.signals.try_emplace(name);

  DetectorOptions& loss = result.loss.detector;
  const auto override_shared = [&](DetectorOptions& detector) {
    // A window that suits one rule does not suit the other.
    if (detector.rule != loss.rule) return;
    detector.window = window.value_or(detector.window);
    detector.threshold = threshold.value_or(detector.threshold);
    detector.warmup = warmup.value_or(detector.warmup);
    detector.finite_only = finite_only.value_or(detector.finite_only);
  };
  override_shared(loss);
  override_shared(result.grad_norm.detector);
  for (auto& [name, signal] : result.signals) override_shared(signal.detector);

  if (mode) loss.mode = mode_from_flag(*mode);
  if (atol) loss.atol = atol;
  if (rtol) loss.rtol = rtol;
  if (on_spike) {
    try {
      result.set_on_spike(parse_action(*on_spike));
    } catch (const InputError& error) {
      throw InputError(fmt::format("--on-spike: {}", error.what()));
    }
  }
  validate(result);
  return result;
}

}  // namespace spikeguard
