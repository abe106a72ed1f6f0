#include "detector/saved_fields.hpp"

#include <cmath>

#include <fmt/format.h>

namespace spikeguard {
namespace {

bool is_within(double value, double largest) {
  return std::isinf(largest) || std::abs(value) <= largest;
}

}  // namespace

Json saved_numbers(std::span<const double> values) {
  Json list = Json::array();
  for (const double value : values) list.push_back(json_number(value));
  return list;
}

std::vector<double> read_saved_numbers(const Fields& state, std::string_view key, double largest) {
  std::vector<double> values;
  for (const Json& item : state.array(key)) {
    values.push_back(number_from_json(item));
    if (!is_within(values.back(), largest)) state.refuse(key, "a list of finite numbers");
  }
  return values;
}

double read_saved_number(const Fields& state, std::string_view key, double least, double most) {
  const double value = state.number(key);
  if (std::isnan(value) || value < least || value > most) {
    state.refuse(key, fmt::format("from {:.3g} to {:.3g}", least, most));
  }
  return value;
}

std::int64_t read_saved_count(const Fields& state, std::string_view key, std::int64_t most) {
  const std::int64_t count = state.integer(key);
  if (count < 0 || count > most) state.refuse(key, fmt::format("from 0 to {}", most));
  return count;
}

}  // namespace spikeguard
