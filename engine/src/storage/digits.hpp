#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace spikeguard {

/// The number that `digits` spells; empty for a sign, any other character or an overflow.
inline std::optional<std::int64_t> parse_digits(std::string_view digits) {
  std::int64_t number = 0;
  if (digits.find_first_not_of("0123456789") != std::string_view::npos) return std::nullopt;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (result.ec != std::errc()) return std::nullopt;
  return number;
}

}  // namespace spikeguard
