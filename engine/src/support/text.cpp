#include "spikeguard/detail/text.hpp"

#include <charconv>

#include <fmt/format.h>
#include <boost/endian/conversion.hpp>
#include <boost/nowide/utf/convert.hpp>

namespace spikeguard {
namespace {

namespace utf = boost::nowide::utf;

// Turns UTF-16 from the encoding's byte order into this machine's, or back.
void reorder_units(std::u16string& units, Encoding encoding) {
  using boost::endian::order;
  const order stored = encoding == Encoding::utf16_big_endian ? order::big : order::little;
  for (char16_t& unit : units) {
    unit = boost::endian::conditional_reverse<std::uint16_t>(unit, stored, order::native);
  }
}

std::u16string utf16_units(std::string_view bytes, Encoding encoding) {
  std::u16string units(bytes.size() / 2, 0);
  bytes.copy(reinterpret_cast<char*>(units.data()), 2 * units.size());
  reorder_units(units, encoding);
  return units;
}

// Control characters, and those that break a line or turn the direction of the text around them.
bool steers_display(utf::code_point code) {
  const auto is_in = [code](utf::code_point first, utf::code_point last) {
    return code >= first && code <= last;
  };
  return code < 0x20 || is_in(0x7f, 0x9f) || code == 0x61c || is_in(0x200e, 0x200f) ||
         is_in(0x2028, 0x202e) || is_in(0x2066, 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  auto copied = text.begin();
  for (auto next = text.begin(); next != text.end();) {
    const auto first = next;
    const utf::code_point code = utf::utf_traits<char>::decode(next, text.end());
    if (!steers_display(code) && utf::is_valid_codepoint(code)) continue;
    out.append(copied, first).append(fmt::format("\\x{:02x}", static_cast<unsigned char>(*first)));
    copied = next = first + 1;
  }
  out.append(copied, text.end());
  return out;
}

std::string printable_json(std::string_view json) {
  std::string out;
  auto copied = json.begin();
  for (auto next = json.begin(); next != json.end();) {
    const auto first = next;
    const utf::code_point code = utf::utf_traits<char>::decode(next, json.end());
    if (code == '\n' || !steers_display(code)) continue;
    out.append(copied, first).append(fmt::format("\\u{:04x}", code));
    copied = next;
  }
  return out.append(copied, json.end());
}

std::string excerpt(std::string_view text, std::size_t length) {
  if (text.size() <= length) return printable(text);
  while (length > 0 && utf::utf_traits<char>::is_trail(text[length])) --length;
  return printable(text.substr(0, length)) + "...";
}

std::size_t count_characters(std::string_view text) {
  return utf::convert_string<char32_t>(text.data(), text.data() + text.size()).size();
}

std::string name_ranks(std::span<const int> ranks) {
  constexpr int most_runs = 8;
  if (ranks.empty()) return "no rank";
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  int runs = 0;
  for (std::size_t first = 0; first < ranks.size();) {
    if (++runs > most_runs) return out + fmt::format(", ... ({} in all)", ranks.size());
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] - 1 == ranks[last]) ++last;
    out += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last > first) out += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return out;
}

std::string csv_text(std::string_view text) {
  std::string cell = printable(text);
  if (cell.find_first_of("=+-@") == 0) cell.insert(0, "'");
  if (cell.find_first_of(",\"") == std::string::npos) return cell;
  std::string quoted = "\"";
  for (const char c : cell) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

std::optional<std::int64_t> parse_digits(std::string_view digits) {
  std::int64_t number = 0;
  if (digits.find_first_not_of("0123456789") != std::string_view::npos) return std::nullopt;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (result.ec != std::errc()) return std::nullopt;
  return number;
}

ByteOrderMark byte_order_mark(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe")) return {Encoding::utf16_little_endian, 2};
  if (bytes.starts_with("\xfe\xff")) return {Encoding::utf16_big_endian, 2};
  return {Encoding::utf8, bytes.starts_with("\xef\xbb\xbf") ? 3U : 0U};
}

std::string to_utf8(std::string_view bytes, Encoding encoding) {
  if (encoding == Encoding::utf8) return std::string(bytes);
  const std::u16string units = utf16_units(bytes, encoding);
  return utf::convert_string<char>(units.data(), units.data() + units.size());
}

std::string from_utf8(std::string_view text, Encoding encoding) {
  if (encoding == Encoding::utf8) return std::string(text);
  std::u16string units = utf::convert_string<char16_t>(text.data(), text.data() + text.size());
  reorder_units(units, encoding);
  return {reinterpret_cast<const char*>(units.data()), 2 * units.size()};
}

std::size_t size_of_whole_utf16(std::string_view bytes, Encoding encoding) {
  const std::size_t size = bytes.size() / 2 * 2;
  const bool half_a_pair = size > 0 && utf::utf_traits<char16_t>::is_first_surrogate(
                                           utf16_units(bytes.substr(size - 2), encoding)[0]);
  return half_a_pair ? size - 2 : size;
}

std::string to_plain_utf8(std::string_view bytes) {
  const ByteOrderMark mark = byte_order_mark(bytes);
  return to_utf8(bytes.substr(mark.size), mark.encoding);
}

}  // namespace spikeguard
