#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace spikeguard {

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
