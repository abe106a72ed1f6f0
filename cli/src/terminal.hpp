#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "analysis/output.hpp"

namespace spikeguard::cli {

/// To standard output, as it is.
void print(std::string_view text);
/// Throws Error if standard output did not take all that was printed.
void flush_output();
/// One line on standard error.
void note(std::string_view line);
/// On standard error: one line that rewrites itself on a terminal, else a line a second.
analysis::Progress search_progress();

/// The titles and all rows, with the columns as wide as they need to be.
std::string table_text(const analysis::Table& table);
/// One line of a table whose rows are not all known yet, with its columns at their least width.
std::string title_line(const analysis::Table& table);
std::string table_line(const analysis::Table& table, const analysis::Cells& cells);

/// Breaks at spaces into lines of about 100 columns, all but the first after `indent` spaces.
std::string wrapped(std::string_view text, std::size_t indent);

}  // namespace spikeguard::cli
