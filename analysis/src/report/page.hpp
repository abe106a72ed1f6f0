#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "spikeguard/detail/json.hpp"

namespace spikeguard::cli {

/// The text of plotly.js: from that file, or else the built-in one. Throws InputError.
std::string plotting_library(const std::optional<std::string>& file);

/// One HTML file that draws `data`, as report_data.hpp lays it out, and loads nothing else.
std::string report_page(const Json& data, std::string_view plotly);

}  // namespace spikeguard::cli
