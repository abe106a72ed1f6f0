#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "logs/numbers.hpp"

namespace spikeguard::logs {

struct TableLayout {
  /// A line feed stands for a single column.
  char delimiter = ',';
  DecimalMark mark = DecimalMark::unknown;
  std::vector<std::string> header;
  /// The lines before the first row, the header's among them. Blank ones do not count.
  std::size_t lines_above = 0;
  /// How many of loss, gradient norm and step the header names.
  int known_columns = 0;
};

/// The table that these first lines of a file begin, if they do.
std::optional<TableLayout> find_table(const std::vector<std::string>& lines);

bool is_comment(std::string_view line);

/// A header cell, less a comment sign before it and the quote that shields it from spreadsheets.
std::string_view column_name(std::string_view cell);

}  // namespace spikeguard::logs
