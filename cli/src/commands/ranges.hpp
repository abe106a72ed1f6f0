#pragma once

#include <string_view>
#include <vector>

#include "spikeguard/verdict.hpp"

namespace spikeguard::cli {

/// Reads "7", "3-5" or a list such as "3-5,7". Throws InputError.
std::vector<BatchRange> parse_ranges(std::string_view text);

}  // namespace spikeguard::cli
