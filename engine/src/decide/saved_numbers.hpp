#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "spikeguard/detail/json.hpp"

// Lists of numbers in a saved state.
namespace spikeguard {

inline Json json_numbers(std::span<const double> values) {
  Json list = Json::array();
  for (const double value : values) list.push_back(json_number(value));
  return list;
}

inline std::vector<double> saved_numbers(const Fields& state, std::string_view key) {
  std::vector<double> values;
  for (const Json& value : state.array(key)) values.push_back(number_from_json(value));
  return values;
}

}  // namespace spikeguard
