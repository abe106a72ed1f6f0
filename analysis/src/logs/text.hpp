#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include <fmt/format.h>
#include <re2/re2.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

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
std::size_t skip_while(std::string_view text, std::size_t at, auto test) {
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

template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> message, Values&&... values) {
  throw InputError(fmt::format(message, std::forward<Values>(values)...));
}

/// Choices for the user, one on each line. Of many, only the first are shown.
std::string listed(const auto& choices, auto text_of) {
  constexpr std::size_t most = 30;
  std::string text;
  for (std::size_t count = 0; const auto& choice : choices) {
    if (++count > most) return text + fmt::format("\n  and {} more", choices.size() - most);
    text += "\n  " + shown(text_of(choice));
  }
  return text;
}

/// A regular expression over bytes, since a log need not be valid UTF-8.
struct Regex : RE2 {
  explicit Regex(const std::string& pattern) : RE2(pattern, Latin1) {}
  bool is_in(std::string_view text) const {
    return PartialMatch({text.data(), text.size()}, *this);
  }
};

/// The pieces of a text that lie between any of these characters.
std::vector<std::string_view> pieces_of(std::string_view text, std::string_view separators);

/// The words of a string literal, which are separated by spaces.
class WordSet {
 public:
  explicit WordSet(std::string_view words) {
    for (const std::string_view word : pieces_of(words, " ")) words_.insert(word);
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
