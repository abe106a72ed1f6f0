#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// The fields of a detector's saved state. The readers throw InputError that names the field.
Json saved_numbers(std::span<const double> values);
/// `largest` bounds the size of each number; where it is infinite, NaN passes too.
std::vector<double> read_saved_numbers(const Fields& state, std::string_view key, double largest);
double read_saved_number(const Fields& state, std::string_view key, double least, double most);
/// From 0 to `most`.
std::int64_t read_saved_count(const Fields& state, std::string_view key,
                              std::int64_t most = std::int64_t{1} << 62);

}  // namespace spikeguard
