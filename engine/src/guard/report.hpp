#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "spikeguard/communicator.hpp"
#include "spikeguard/options.hpp"

namespace spikeguard {

/// Tells the user, once for the whole job.
inline void report(const Communicator& communicator, const GuardOptions& options,
                   std::string_view text) {
  if (communicator.rank() != 0) return;
  if (options.log) {
    options.log(text);
  } else {
    std::fputs(("spikeguard: " + std::string(text) + "\n").c_str(), stderr);
  }
}

}  // namespace spikeguard
