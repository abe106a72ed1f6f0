#pragma once

#include <string>
#include <vector>

namespace spikeguard {

/// The `spikeguard` command. `arguments` come without the program's name. It prints to the
/// process's standard output and error, throws nothing, and returns the exit code.
int run_command(const std::vector<std::string>& arguments);

}  // namespace spikeguard
