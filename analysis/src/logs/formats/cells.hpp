#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spikeguard::logs {

/// Splits the lines of a table. With a space as the delimiter, any run of blanks separates.
class CellSplitter {
 public:
  explicit CellSplitter(char delimiter) : delimiter_(delimiter) {}

  /// Returns false if a quoted cell goes on, which the next line then continues.
  bool feed(std::string_view line);
  /// Trimmed and unquoted. Valid until the next `feed`.
  const std::vector<std::string_view>& cells() const { return cells_; }
  bool inside_quotes() const { return quoted_; }
  std::size_t bytes() const { return text_.size(); }

 private:
  char delimiter_;
  bool quoted_ = false;
  std::string text_;
  std::vector<std::size_t> ends_;
  std::vector<std::string_view> cells_;
};

}  // namespace spikeguard::logs
