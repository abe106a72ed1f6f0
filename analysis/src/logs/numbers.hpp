#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace spikeguard::logs {

struct Number {
  double value;
  std::size_t length;
};

/// The number that `text` begins with, as programs print it, NaN and infinity included.
std::optional<Number> leading_number(std::string_view text);

enum class DecimalMark { unknown, point, comma };

/// What a cell alone proves: `2,5` has a decimal comma, while `2,500` could be either.
DecimalMark decimal_mark_in(std::string_view cell);

/// A cell that holds one number and nothing else, perhaps with separators between thousands, or
/// in a wrapper such as `tensor(2.5)`. With an unknown mark, `2,500` is not a number.
std::optional<double> cell_number(std::string_view cell, DecimalMark mark = DecimalMark::point);

/// An empty cell, or a word for one: `NA`, `null`, `None`, `-`.
bool is_missing(std::string_view cell);

/// `tensor`, `np.float32` and the like, in lower case.
bool is_number_wrapper(std::string_view word);

}  // namespace spikeguard::logs
