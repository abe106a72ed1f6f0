#include "logs/text.hpp"

#include <charconv>
#include <limits>

namespace spikeguard::logs {
namespace {

constexpr std::size_t longest_decorated_cell = 200;

std::optional<double> only_number(std::string_view text) {
  const auto number = leading_number(text);
  return number && number->length == text.size() ? std::optional(number->value) : std::nullopt;
}

std::optional<double> number_with_marks(std::string text, char decimal) {
  static const Regex grouped(R"(^[-+]?[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+|( \d{3})+|('\d{3})+)$)");
  const std::string whole = text.substr(0, text.find(decimal));
  if (whole.size() > 4 && grouped.is_in(whole)) std::erase(text, whole[whole.size() - 4]);
  if (decimal == ',' && text.find('.') != std::string::npos) return std::nullopt;
  std::ranges::replace(text, decimal, '.');
  return only_number(text);
}

std::string_view unwrapped(std::string_view cell) {
  const std::size_t open = cell.find('(');
  if (open != cell.npos && cell.ends_with(')') &&
      is_number_wrapper(lowered(cell.substr(0, open)))) {
    cell.remove_prefix(open + 1);
    cell = cell.substr(0, cell.find_first_of(",)"));
  }
  if (cell.starts_with('[') && cell.ends_with(']')) cell = cell.substr(1, cell.size() - 2);
  return cell;
}

std::string with_ascii_signs(std::string_view cell) {
  static const Regex minus("\u2212"), narrow_space("\u202f");
  std::string text(cell);
  if (text.find('\xe2') == text.npos) return text;
  RE2::GlobalReplace(&text, minus, "-");
  RE2::GlobalReplace(&text, narrow_space, " ");
  return text;
}

}  // namespace

std::vector<std::string_view> pieces_of(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (std::size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos;) {
    at += pieces.emplace_back(text.substr(at, text.find_first_of(separators, at) - at)).size();
  }
  return pieces;
}

std::optional<Number> leading_number(std::string_view text) {
  const std::size_t plus = text.starts_with('+') && char_at(text, 1) != '-' ? 1 : 0;
  double value = 0;
  const auto [end, error] = std::from_chars(text.data() + plus, text.data() + text.size(), value);
  if (error == std::errc::invalid_argument) return std::nullopt;
  const std::string_view digits = text.substr(0, end - text.data());
  if (error == std::errc::result_out_of_range) {
    const bool tiny =
        digits.find('-', 1) != digits.npos || digits.starts_with("0.") || digits.starts_with("-0.");
    value = tiny ? 0 : std::numeric_limits<double>::infinity();
    if (digits.starts_with('-')) value = -value;
  }
  return Number{value, digits.size()};
}

DecimalMark decimal_mark_in(std::string_view cell) {
  if (cell.size() > longest_decorated_cell) return DecimalMark::unknown;
  const std::string text = with_ascii_signs(trimmed(cell));
  const bool with_point = number_with_marks(text, '.').has_value();
  const bool with_comma = number_with_marks(text, ',').has_value();
  if (with_point == with_comma) return DecimalMark::unknown;
  return with_point ? DecimalMark::point : DecimalMark::comma;
}

std::optional<double> cell_number(std::string_view cell, DecimalMark mark) {
  cell = trimmed(cell);
  if (mark != DecimalMark::comma) {
    if (const auto value = only_number(cell)) return value;
  }
  if (cell.empty() || cell.size() > longest_decorated_cell) return std::nullopt;
  const std::string text = with_ascii_signs(unwrapped(cell));
  const auto with_point = number_with_marks(text, '.');
  const auto with_comma = number_with_marks(text, ',');
  if (!with_point || !with_comma) return with_point ? with_point : with_comma;
  if (mark == DecimalMark::unknown && text.find(',') != text.npos) return std::nullopt;
  return mark == DecimalMark::comma ? with_comma : with_point;
}

bool is_missing(std::string_view cell) {
  static const WordSet words("na n/a #n/a <na> null none nil undefined - -- ---");
  cell = trimmed(cell);
  // Transformers' table in a notebook says "No log".
  return cell.empty() || cell == "No log" || (cell.size() < 10 && words(lowered(cell)));
}

bool is_number_wrapper(std::string_view word) {
  static const WordSet words(
      "tensor tf.tensor array metatensor np.float16 np.float32 np.float64 np.int32 np.int64");
  return words(word);
}

}  // namespace spikeguard::logs
