#include "logs/lines.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "logs/limits.hpp"
#include "logs/notes.hpp"
#include "logs/strings.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

constexpr char escape = '\x1b';

std::size_t find_line_end(std::string_view text, std::size_t from) {
  return skip_while(text, from, [](char c) { return c != '\n' && c != '\r'; });
}

std::size_t skip_terminal_code(std::string_view line, std::size_t at) {
  const char kind = char_at(line, at + 1);
  if (kind == '[') return skip_while(line, at + 2, [](char c) { return c >= ' ' && c < '@'; }) + 1;
  if (kind != ']') return at + (kind == '(' ? 3 : 2);
  return skip_while(line, at + 2, [](char c) { return c != '\a' && c != escape; });
}

std::string_view without_terminal_codes(std::string_view line, std::string& storage) {
  const auto ordinary = [](char c) {
    return (static_cast<unsigned char>(c) >= ' ' || c == '\t') && c != '\xc2' && c != '\xef';
  };
  if (std::ranges::all_of(line, ordinary)) return line;
  storage.clear();
  for (std::size_t at = 0; at < line.size();) {
    const std::string_view rest = line.substr(at);
    if (rest[0] == escape) {
      at = skip_terminal_code(line, at);
    } else if (rest.starts_with("\xef\xbb\xbf")) {  // the mark of a file that was appended
      at += 3;
    } else if (rest.starts_with("\xc2\xa0")) {  // a no-break space
      storage += ' ';
      at += 2;
    } else {
      if (static_cast<unsigned char>(rest[0]) >= ' ' || rest[0] == '\t') storage += rest[0];
      ++at;
    }
  }
  return storage;
}

}  // namespace

Lines::Lines(std::unique_ptr<Input> input, Notes& notes) : input_(std::move(input)), notes_(notes) {
  const std::string_view head = input_->pending();
  line_feeds_ = head.find('\n') != std::string_view::npos;
}

bool Lines::next(std::string_view& line) {
  for (;;) {
    std::string_view text = input_->pending();
    const std::size_t end = searched_ = find_line_end(text, searched_);
    const bool starts_line = last_end_ == '\n' || !line_feeds_;
    if (end > limits::line_bytes) {
      throw InputError(fmt::format("line {} is longer than the limit of {} MiB",
                                   number_ + (starts_line ? 1 : 0),
                                   limits::line_bytes / limits::mebibyte));
    }
    open_ended_ = end == text.size();
    if (open_ended_) {
      if (input_->read_more()) continue;
      text = input_->pending();
      if (!input_->ended()) return false;
      if (input_->interrupted()) notes_.warn_cut_off();
      if (text.empty() || input_->interrupted()) return false;
    }
    if (starts_line) ++number_;
    last_end_ = char_at(text, end);
    input_->consume(open_ended_ ? end : end + 1);
    searched_ = 0;
    line = without_terminal_codes(text.substr(0, end), cleaned_);
    if (!trimmed(line).empty()) return true;
  }
}

std::vector<std::string> first_lines(std::string_view text, bool whole, std::size_t count) {
  std::vector<std::string> lines;
  std::string storage;
  for (std::size_t at = 0; at < text.size() && lines.size() < count;) {
    const std::size_t end = find_line_end(text, at);
    if (end == text.size() && !whole) break;
    const std::string_view line = without_terminal_codes(text.substr(at, end - at), storage);
    if (!trimmed(line).empty()) lines.emplace_back(line);
    at = end + 1;
  }
  return lines;
}

}  // namespace spikeguard::logs
