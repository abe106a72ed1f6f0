#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "spikeguard/detail/text.hpp"

// The characters, words and numbers of a log's text, whatever the locale.
namespace spikeguard::logs {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
inline bool is_letter(char c) { return is_upper(c) || (c >= 'a' && c <= 'z'); }
inline bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }
inline bool is_whole_number(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, is_digit);
}

/// The character at `index`, or 0 outside the text.
inline char char_at(std::string_view text, std::size_t index) {
  return index < text.size() ? text[index] : '\0';
}

/// The first index from `at` on whose character fails the test.
template <class Test>
std::size_t skip_while(std::string_view text, std::size_t at, Test test) {
  while (at < text.size() && test(text[at])) ++at;
  return at;
}

inline std::string lowered(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
  return out;
}

inline std::string_view trimmed(std::string_view text) {
  text.remove_prefix(skip_while(text, 0, is_blank));
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

/// A log's text as it is shown in a message.
inline std::string shown(std::string_view text) { return '"' + excerpt(text, 120) + '"'; }

/// The words of a string literal, which are separated by single spaces.
class WordSet {
 public:
  explicit WordSet(std::string_view words) {
    for (std::size_t at = 0; at < words.size();) {
      const std::size_t end = std::min(words.find(' ', at), words.size());
      words_.insert(words.substr(at, end - at));
      at = end + 1;
    }
  }
  bool operator()(std::string_view word) const { return words_.contains(word); }

 private:
  std::unordered_set<std::string_view> words_;
};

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
