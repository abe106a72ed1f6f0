#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace spikeguard {

/// The number that `digits` spells; empty for a sign, any other character or an overflow.
inline std::optional<std::int64_t> parse_digits(std::string_view digits) {
  std::int64_t number = 0;
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  if (error != std::errc() || stop != end || digits.starts_with('-')) return std::nullopt;
  return number;
}

}  // namespace spikeguard
