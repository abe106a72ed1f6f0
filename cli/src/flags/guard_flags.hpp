#pragma once

#include <optional>
#include <string>
#include <vector>

#include "spikeguard/options.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
namespace CLI {
class App;
}

namespace spikeguard {

/// The flags that every program takes for the guard's options.
struct GuardFlags {
  std::optional<std::string> config;
  std::optional<std::string> preset;
  std::optional<int> window;
  std::optional<double> threshold;
  std::optional<int> warmup;
  std::optional<bool> finite_only;
  std::optional<std::string> mode;
  std::optional<double> atol;
  std::optional<double> rtol;
  std::optional<std::string> on_spike;

  /// Adds the flags to `app`, which fills in this object when it parses. Without `with_searched`,
  /// --window and --threshold are left out.
  void add_to(CLI::App& app, bool with_searched = true);

  /// The defaults, overridden by the preset, then the file, then the other flags. The
  /// `signals` are added where the file does not name them. Throws InputError.
  GuardOptions options(const std::vector<std::string>& signals = {}) const;
};

}  // namespace spikeguard
