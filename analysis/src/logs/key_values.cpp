#include "logs/key_values.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "logs/input.hpp"
#include "logs/text.hpp"

namespace spikeguard::logs {
namespace {

constexpr std::size_t most_key_words = 4;
constexpr std::size_t longest_aside = 20;
constexpr std::string_view wide_colon = "\uff1a";

bool is_word_character(char c) { return is_letter(c) || is_digit(c) || c == '_'; }
bool is_quote(char c) { return c == '"' || c == '\'' || c == '\\'; }

class KeyValueScanner {
 public:
  explicit KeyValueScanner(std::string_view line) : line_(line) {}

  std::vector<KeyValue> scan() {
    while (at_ < line_.size()) {
      const char c = line_[at_];
      if (is_blank(c)) {
        take_blanks();
      } else if (number_at(at_)) {
        take_number();
      } else if (is_letter(c) || c == '_') {
        take_word();
      } else {
        take_mark(c);
      }
    }
    name_number_before();
    return std::move(found_);
  }

 private:
  char peek(std::size_t at) const { return char_at(line_, at); }
  std::size_t after_blanks(std::size_t at) const { return skip_while(line_, at, is_blank); }

  bool follows_number() const { return !found_.empty() && after_number_ == at_; }

  bool number_at(std::size_t at) const {
    if (peek(at) == '-' || peek(at) == '+') ++at;
    if (is_digit(peek(at))) return true;
    if (peek(at) == '.') return is_digit(peek(at + 1)) && peek(at - 1) != '.';
    // "nan" is also a word, as in "number of nan iterations".
    const bool in_list = words_.empty() && !found_.empty() && found_.back().key.empty();
    if ((words_.empty() && !in_list) || !is_letter(peek(at))) return false;
    const auto number = leading_number(line_.substr(at, sizeof "infinity"));
    if (!number || is_word_character(peek(at + number->length))) return false;
    return in_list || assigned_ || meaning_of(key()).measures();
  }

  void take_blanks() {
    const std::size_t end = after_blanks(at_);
    const bool gap = end - at_ > 1 || line_[at_] == '\t';
    if (gap && !assigned_ && is_letter(peek(end)) && !number_at(end)) drop_words();
    at_ = end;
  }

  void take_word() {
    std::size_t end = at_;
    do {
      end = skip_while(line_, end + 1, is_word_character);
    } while (std::string_view("/.-@").find(peek(end)) != std::string_view::npos &&
             is_word_character(peek(end + 1)));
    const std::string_view word = line_.substr(at_, std::min(end - at_, limits::name_bytes));
    const bool after_number = follows_number();
    at_ = end;
    const std::string lower = lowered(word.substr(0, longest_aside));
    if (peek(at_) == '(' && is_number_wrapper(lower)) return;
    if (!words_.empty() && !assigned_ && (lower == "is" || lower == "was")) {
      assigned_ = true;
      return;
    }
    if (assigned_ && names_a_series(word)) {
      return found_.push_back({.key = take_key(false), .word = word, .begin = at_});
    }
    if (assigned_ && is_missing(word)) words_.clear();  // "val: n/a" says nothing of the rest
    if (assigned_) drop_words();
    const char next = peek(after_blanks(at_));
    const bool names_value = next == ':' || next == '=';
    if (!names_value && (is_log_level(lower) || (after_number && is_unit(lower)))) {
      drop_words();
      return;
    }
    add_word(word);
  }

  // "run=a" does, but neither "run: step 5" nor a path.
  bool names_a_series(std::string_view word) const {
    if (meaning_of(key()).series == SeriesFit::none || word.find('/') != word.npos) return false;
    return !meaning_of(word).measures() && !meaning_of(word).places();
  }

  void add_word(std::string_view word) {
    if (words_.size() == most_key_words) drop_first_words(1);
    words_.push_back(word);
  }

  void take_mark(char c) {
    const bool colon = line_.substr(at_).starts_with(wide_colon);
    if (c == '(' && take_aside()) return;
    if (c == ',' || c == '|') name_number_before();
    at_ += colon ? wide_colon.size() : 1;
    if (is_quote(c)) return;
    if (c == ':' || c == '=' || colon || (c == '|' && boxed_) || (c == '>' && assigned_)) {
      assigned_ = !words_.empty();
      return;
    }
    // "Step [10/50]", "step #10", "loss - 2.5", "loss -> 2.5".
    if (c == '-' && peek(at_) == '>') ++at_;
    const bool leads_in = c == '[' || c == '(' || c == '#' || c == '-';
    const std::size_t next = after_blanks(peek(at_) == '[' ? at_ + 1 : at_);
    if (!leads_in || !number_at(next)) drop_words();
  }

  // In "2.5 loss, 0.1 rate", words that lead to no number name the one before them.
  void name_number_before() {
    if (words_.empty() || assigned_ || found_.empty()) return;
    KeyValue& last = found_.back();
    if (!last.key.empty() || last.whole || words_[0].data() != line_.data() + after_number_) return;
    last.key = key();
    // "1.38, 0.97 avg" is a loss and its average.
    KeyValue& before = found_[found_.size() - std::min<std::size_t>(found_.size(), 2)];
    if (words_[0] == "avg" && before.key.empty() && !before.whole) before.key = "loss";
  }

  // A word in brackets belongs to the key: "loss (avg)", "Epoch(val)", "time (ms)". After a value,
  // it belongs to that: "loss 2.5 (val)".
  bool take_aside() {
    const std::string_view rest = line_.substr(at_ + 1, longest_aside);
    const std::size_t size = skip_while(rest, 0, [](char c) { return is_letter(c) || c == '/'; });
    if (assigned_ || size == 0 || char_at(rest, size) != ')') return false;
    const std::string_view word = rest.substr(0, size);
    if (!words_.empty()) {
      add_word(word);
    } else if (follows_number() && found_.back().value != std::floor(found_.back().value)) {
      found_.back().phase = std::max(found_.back().phase, phase_of_word(lowered(word)));
    } else {
      return false;
    }
    at_ += size + 2;
    return true;
  }

  void take_number() {
    const auto [number, whole] = read_number();
    KeyValue pair{.value = number.value, .begin = at_ - number.length, .end = at_, .whole = whole};
    const std::size_t total = after_blanks(after_blanks(at_) + 1);
    if (whole && peek(after_blanks(at_)) == '/' && is_digit(peek(total))) {
      at_ = total;
      pair.out_of = read_number().first.value;
    }
    if (skip_compound(whole)) {
      drop_words();
      return;
    }
    pair.key = take_key(whole);
    pair.phase = phase_;
    after_number_ = after_blanks(at_);
    found_.push_back(std::move(pair));
  }

  // Moves past a number, which may be "12,500", "1,004.6" or "2,25", and says whether it is whole.
  std::pair<Number, bool> read_number() {
    Number number = leading_number(line_.substr(at_)).value_or(Number{0, 1});
    const bool digits = is_whole_number(line_.substr(at_, number.length));
    if (digits && peek(at_ + number.length) == ',') {
      std::string_view text = line_.substr(at_, 2 * longest_aside);
      text = text.substr(0, text.find_first_not_of("0123456789,."));
      text = text.substr(0, text.find_last_not_of(",.") + 1);
      if (const auto value = cell_number(text)) number = {*value, text.size()};
    }
    at_ += number.length;
    return {number, digits && number.value == std::floor(number.value)};
  }

  // Dates, times and versions are not values.
  bool skip_compound(bool whole) {
    const std::string_view joints = whole ? ":-/." : ".";
    if (joints.find(peek(at_)) == joints.npos || !is_digit(peek(at_ + 1))) return false;
    at_ = skip_while(line_, at_, [](char c) {
      return is_digit(c) || c == ':' || c == '-' || c == '/' || c == '.';
    });
    return true;
  }

  std::string key() const { return fmt::to_string(fmt::join(words_, " ")); }

  std::string take_key(bool whole) {
    if (words_.size() > 1 && whole) drop_words_before_step();
    std::string name = key();
    // "Val acc 0.9, loss 2.5" is all validation, but "val loss 2.5" speaks only for itself.
    const bool for_itself =
        (words_.size() == 1 && !whole) || std::ranges::any_of(words_, [](std::string_view word) {
          return lowered(word).find("loss") != std::string::npos;
        });
    if (for_itself) words_.clear();
    drop_words();
    return name;
  }

  // In "validation loss at iteration 50", only the last word names the number.
  void drop_words_before_step() {
    std::size_t first = words_.size() - 1;
    if (phase_of_word(lowered(words_[first])) != Phase::unsaid) --first;  // "Epoch(train)"
    if (!is_step_word(lowered(words_[first]))) return;
    if (first > 0 && qualifies_step(lowered(words_[first - 1]))) --first;
    drop_first_words(first);
  }

  // Words that name no number still say what the rest of the line is about.
  void drop_first_words(std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      const Phase phase = phase_of_word(lowered(words_[i]));
      // "Final training results" stays a summary.
      if (phase != Phase::unsaid && phase_ != Phase::summary) phase_ = phase;
    }
    words_.erase(words_.begin(), words_.begin() + static_cast<std::ptrdiff_t>(count));
  }

  void drop_words() {
    drop_first_words(words_.size());
    assigned_ = false;
  }

  std::string_view line_;
  std::vector<KeyValue> found_;
  std::vector<std::string_view> words_;
  std::size_t at_ = 0;
  std::size_t after_number_ = 0;
  Phase phase_ = Phase::unsaid;
  bool assigned_ = false;
  // "|   loss   | 0.25 |" is one row of a box.
  bool boxed_ = trimmed(line_).starts_with('|') && trimmed(line_).ends_with('|') &&
                std::ranges::count(line_, '|') == 3;
};

}  // namespace

std::vector<KeyValue> find_key_values(std::string_view line) {
  return KeyValueScanner(line).scan();
}

}  // namespace spikeguard::logs
