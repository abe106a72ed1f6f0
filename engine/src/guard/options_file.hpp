#pragma once

#include <string>

#include "spikeguard/options.hpp"

namespace spikeguard {

/// What `GuardOptions::load` reads. Apart from options_json.hpp, so that an adapter needs no JSON.
std::string options_file_text(const GuardOptions& options);

}  // namespace spikeguard
