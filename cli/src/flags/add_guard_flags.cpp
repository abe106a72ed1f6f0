#include <CLI/CLI.hpp>

#include "flags/guard_flags.hpp"

namespace spikeguard {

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
      "For a loss spike or a non-finite gradient: observe, skip (default), zero, rollback, raise. "
      "Gradient spikes are still clipped, and a lasting rise of the loss still rolls back");
}

}  // namespace spikeguard
