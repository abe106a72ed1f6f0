#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/options.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
namespace CLI {
class App;
}

// What `spikeguard` and `spikeguard-train` share: the guard's flags, and the exit codes.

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

inline constexpr int exit_done = 0;
inline constexpr int exit_failure = 1;
inline constexpr int exit_bad_input = 2;
inline constexpr int exit_stopped_by_guard = 3;

/// Runs `body` and returns its exit code. An exception becomes its exit code and, if `speak` is
/// set, "PROGRAM: message" on standard error. Ranks other than 0 pass `speak = false`.
int exit_code_of(std::string_view program, const std::function<int()>& body, bool speak = true);

/// Some of CLI11's messages begin with the program's name, which `exit_code_of` adds again.
inline std::string without_program(std::string message, const std::string& program) {
  if (message.starts_with(program + ": ")) message.erase(0, program.size() + 2);
  return message;
}

}  // namespace spikeguard
