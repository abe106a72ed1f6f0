#include "logs/formats/cells.hpp"

#include "logs/strings.hpp"

namespace spikeguard::logs {

bool CellSplitter::feed(std::string_view line) {
  if (quoted_) {
    text_ += ' ';
  } else {
    text_.clear();
    ends_.clear();
    if (delimiter_ == ' ') line = trimmed(line);
  }
  bool cell_begun = quoted_;
  for (std::size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    if (quoted_) {
      if (c == '"' && char_at(line, at + 1) != '"') {
        quoted_ = false;
      } else {
        text_ += c;
        at += c == '"' ? 1 : 0;
      }
    } else if (delimiter_ == ' ' ? is_blank(c) : c == delimiter_) {
      if (delimiter_ != ' ' || cell_begun) ends_.push_back(text_.size());
      cell_begun = false;
    } else if (c == '"' && !cell_begun) {
      quoted_ = cell_begun = true;
    } else {
      text_ += c;
      cell_begun = cell_begun || !is_blank(c);
    }
  }
  cells_.clear();
  if (quoted_) return false;
  ends_.push_back(text_.size());
  std::size_t start = 0;
  for (const std::size_t end : ends_) {
    cells_.push_back(trimmed(std::string_view(text_).substr(start, end - start)));
    start = end;
  }
  return true;
}

}  // namespace spikeguard::logs
