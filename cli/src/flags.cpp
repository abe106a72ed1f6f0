#include "cli/flags.hpp"

#include <algorithm>
#include <cstdio>
#include <new>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {
namespace {

Mode mode_from_flag(const std::string& name) {
  if (name == "min") return Mode::min;
  if (name == "max") return Mode::max;
  throw InputError(fmt::format("--mode is '{}', but must be min or max", excerpt(name)));
}

// A message may have several lines, and may quote a user's file.
void print_failure(std::string_view program, std::string_view message) {
  std::string text = std::string(program) + ": ";
  while (!message.empty()) {
    const std::string_view line = message.substr(0, message.find('\n'));
    text += printable(line) + '\n';
    message.remove_prefix(std::min(message.size(), line.size() + 1));
  }
  std::fflush(stdout);
  std::fputs(text.c_str(), stderr);
}

}  // namespace

void GuardFlags::add_to(CLI::App& app, bool with_searched) {
  const std::string group = "Guard options (a flag overrides --config, which overrides --preset)";
  const DetectorOptions defaults;
  const auto add = [&](const char* name, auto& target, const char* type, const std::string& help) {
    app.add_option(name, target, help)->type_name(type)->group(group);
  };
  const auto with_default = [](const std::string& help, auto value) {
    return help + " (default " + CLI::detail::to_string(value) + ")";
  };
  add("--config", config, "FILE", "An options file, such as `spikeguard tune` writes");
  add("--preset", preset, "NAME", "lightning: the rule of Lightning's SpikeDetection");
  if (with_searched) {
    add("--window", window, "N",
        with_default("How many recent values the spread is measured over", defaults.window));
    add("--threshold", threshold, "X",
        with_default("How many standard deviations make a spike", defaults.threshold));
  }
  add("--warmup", warmup, "N",
      with_default("How many values pass before a finite one can be flagged", defaults.warmup));
  app.add_flag_callback(
         "--finite-only", [this] { finite_only = true; },
         "Every NaN or infinity is an event (the default)")
      ->group(group);
  app.add_flag_callback(
         "--no-finite-only", [this] { finite_only = false; },
         "Only an infinity in the bad direction is")
      ->group(group);
  add("--mode", mode, "min|max", "Which direction is good for the loss (default min)");
  add("--atol", atol, "X", "A loss spike must also be this far from the expected value");
  add("--rtol", rtol, "X", "A loss spike must also be this share of the expected value away");
  add("--on-spike", on_spike, "ACTION",
      "For every loss spike or non-finite gradient: observe, skip, zero, rollback, raise. The "
      "default skips, but trains on spikes that are slight or keep coming back");
}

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

int exit_code_of(std::string_view program, const std::function<int()>& body, bool speak) {
  const auto fail = [&](std::string_view message, int code) {
    if (speak) print_failure(program, message);
    return code;
  };
  try {
    return body();
  } catch (const TrainingSpikeException& error) {
    return fail(error.what(), exit_stopped_by_guard);
  } catch (const InputError& error) {
    return fail(error.what(), exit_bad_input);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", exit_failure);
  } catch (const std::exception& error) {
    return fail(error.what(), exit_failure);
  }
}

}  // namespace spikeguard
