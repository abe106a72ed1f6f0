#pragma once

// The fields of a detector's saved state. The readers throw InputError that names the field.

#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include <fmt/format.h>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {

inline Json saved_numbers(std::span<const double> values) {
  Json list = Json::array();
  for (const double value : values) list.push_back(json_number(value));
  return list;
}

/// `largest` bounds the size of each number; where it is infinite, NaN passes too.
inline std::vector<double> read_saved_numbers(const Fields& state, std::string_view key,
                                              double largest) {
  std::vector<double> values;
  for (const Json& item : state.array(key)) {
    values.push_back(number_from_json(item));
    const bool fits = std::isinf(largest) || std::abs(values.back()) <= largest;
    if (!fits) state.refuse(key, "a list of finite numbers");
  }
  return values;
}

inline double read_saved_number(const Fields& state, std::string_view key, double least,
                                double most) {
  const double value = state.number(key);
  if (std::isnan(value) || value < least || value > most) {
    state.refuse(key, fmt::format("from {:.3g} to {:.3g}", least, most));
  }
  return value;
}

inline std::int64_t read_saved_count(const Fields& state, std::string_view key,
                                     std::int64_t most = std::int64_t{1} << 62) {
  const std::int64_t count = state.integer(key);
  if (count < 0 || count > most) state.refuse(key, fmt::format("from 0 to {}", most));
  return count;
}

/// By its type: any finite number, a count or a switch.
inline void read_saved(const Fields& state, std::string_view key, double& target) {
  constexpr double largest = std::numeric_limits<double>::max();
  target = read_saved_number(state, key, -largest, largest);
}
inline void read_saved(const Fields& state, std::string_view key, std::int64_t& target) {
  target = read_saved_count(state, key);
}
inline void read_saved(const Fields& state, std::string_view key, bool& target) {
  target = state.boolean(key);
}

}  // namespace spikeguard
