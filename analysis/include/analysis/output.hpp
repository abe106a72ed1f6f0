#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/verdict.hpp"

// How results reach the user. The library prints nothing itself.

namespace spikeguard::analysis {

/// Takes one line for the user, which is safe to print.
using Notify = std::function<void(const std::string&)>;
/// Is told how much of a search is done, first that nothing is. An exception from it ends the
/// search.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

/// The `version` of all JSON that the commands print.
inline constexpr int output_version = 1;

struct TableColumn {
  std::string title;
  /// Numbers are aligned to the right.
  bool numeric = false;
  /// The least width, for a table that is printed before all its rows are known.
  std::size_t width = 0;
};

using Cells = std::vector<std::string>;

/// What the terminal and the report both show. Cells are plain text, and may hold users' names.
struct Table {
  std::vector<TableColumn> columns;
  /// The last cell of a row with fewer cells runs on across the remaining columns.
  std::vector<Cells> rows;
};

/// Four significant digits.
std::string short_number(double value);
/// The same, or "-" where a detector had no expectation or limit yet.
std::string number_or_dash(double value);
/// "12,345".
std::string with_commas(std::uint64_t count);
/// "1 step", "12,345 steps".
std::string counted(std::uint64_t count, std::string_view one, std::string_view many = {});
/// "60", or "60-63".
std::string name_range(BatchRange range);
/// "3-5, 12". A list of more than `most_named_ranges` is cut off.
std::string name_ranges(const std::vector<BatchRange>& ranges, std::string_view between = ", ");
inline constexpr std::size_t most_named_ranges = 12;
/// "0-3, 7".
std::string rank_list(const Event& event);
/// A word that a shell takes as it is.
std::string shell_word(std::string_view text);
/// The same, and one that no command takes for a flag.
std::string shell_path(const std::filesystem::path& path);

/// A file that the user named for a result. Make it before the work, so that a bad name costs none.
class OutputFile {
 public:
  /// Throws InputError, which names `option`, if the file has no folder or is one of the inputs.
  OutputFile(std::string_view option, std::filesystem::path file,
             const std::vector<std::string>& inputs = {});

  /// Replaces the file in one step. Throws Error if it cannot be written.
  void write(std::string_view content) const;

 private:
  std::filesystem::path file_;
};

}  // namespace spikeguard::analysis
