#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace spikeguard::cli {

struct TableColumn {
  std::string title;
  /// Numbers are aligned to the right.
  bool numeric = false;
  /// The least width, for a table that is printed before all its rows are known.
  std::size_t width = 0;
};

using Cells = std::vector<std::string>;

/// Cells are plain text, and may hold users' names.
struct Table {
  std::vector<TableColumn> columns;
  /// The last cell of a row with fewer cells runs on across the remaining columns.
  std::vector<Cells> rows;

  /// For a terminal: the titles and all rows, with the columns as wide as they need to be.
  std::string text() const;
  std::string title_line() const;
  std::string line(const Cells& cells) const;
};

}  // namespace spikeguard::cli
