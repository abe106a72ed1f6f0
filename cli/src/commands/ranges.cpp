#include "commands/ranges.hpp"

#include <charconv>
#include <cstdint>
#include <optional>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"

namespace spikeguard::cli {
namespace {

// Past this, a JSON reader that holds numbers as doubles would change an index.
constexpr std::int64_t largest_index = (std::int64_t{1} << 53) - 1;

std::optional<std::int64_t> parse_index(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  std::int64_t index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  if (index < 0 || index > largest_index) return std::nullopt;
  return index;
}

BatchRange parse_range(std::string_view text, std::string_view whole) {
  const std::size_t dash = text.find('-');
  const auto first = parse_index(text.substr(0, dash));
  const auto last = dash == std::string_view::npos ? first : parse_index(text.substr(dash + 1));
  if (!first || !last) {
    throw InputError(fmt::format("'{}' is not a range: write N or A-B, with numbers from 0 to {}",
                                 excerpt(whole), largest_index));
  }
  if (*first > *last) {
    throw InputError(fmt::format("the range '{}' ends before it begins", excerpt(text)));
  }
  return {*first, *last};
}

// "12,000" reads as the two numbers 12 and 0, which is hardly what was meant.
void refuse_thousands(std::string_view rest, std::string_view whole) {
  if (rest.size() < 2 || rest[0] != '0' || rest[1] < '0' || rest[1] > '9') return;
  throw InputError(
      fmt::format("'{}': a comma separates ranges; write numbers without one", excerpt(whole)));
}

}  // namespace

std::vector<BatchRange> parse_ranges(std::string_view text) {
  std::vector<BatchRange> ranges;
  for (std::string_view rest = text;;) {
    const std::size_t comma = rest.find(',');
    ranges.push_back(parse_range(rest.substr(0, comma), text));
    if (comma == std::string_view::npos) return ranges;
    rest.remove_prefix(comma + 1);
    refuse_thousands(rest, text);
  }
}

}  // namespace spikeguard::cli
