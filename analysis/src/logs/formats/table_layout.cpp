#include "logs/formats/table_layout.hpp"

#include <algorithm>
#include <tuple>

#include "logs/formats/cells.hpp"
#include "logs/limits.hpp"
#include "logs/record.hpp"
#include "logs/strings.hpp"
#include "logs/vocabulary.hpp"

namespace spikeguard::logs {
namespace {

constexpr char single_column = '\n';
constexpr std::size_t longest_title = 10;

struct SplitLine {
  std::size_t index = 0;
  std::vector<std::string> cells;
  std::size_t filled = 0;
  std::size_t numbers = 0;
  bool comment = false;
};
using SplitLines = std::vector<SplitLine>;

// Lines whose cells are all empty, or only rule off others, are dropped.
SplitLines split_all(const std::vector<std::string>& lines, char delimiter) {
  SplitLines out;
  CellSplitter splitter(delimiter);
  for (std::size_t index = 0; index < lines.size(); ++index) {
    const std::string_view text = lines[index];
    const bool comment = !splitter.inside_quotes() && is_comment(text);
    if (!splitter.feed(text.substr(comment ? 1 : 0))) continue;
    if (splitter.cells().size() > limits::names) return {};
    if (text.find_first_not_of("-=+|:,; \t") == text.npos) continue;
    SplitLine line{.index = index, .comment = comment};
    for (const std::string_view cell : splitter.cells()) {
      line.cells.emplace_back(cell);
      line.filled += is_missing(cell) ? 0 : 1;
      line.numbers += cell_number(cell) ? 1 : 0;
    }
    if (line.filled > 0) out.push_back(std::move(line));
  }
  return out;
}

// Blanks and bars also separate prose, so rows split by them must be mostly numbers.
bool is_loose(char delimiter) { return delimiter == ' ' || delimiter == '|'; }

bool is_row(const SplitLine& line, std::size_t width, char delimiter) {
  if (line.comment || line.numbers == 0) return false;
  if (is_loose(delimiter)) return line.cells.size() == width && 3 * line.numbers >= 2 * line.filled;
  return line.cells.size() > 1 || width == 1;
}

int count_known_columns(const SplitLine& line) {
  bool loss = false;
  bool grad_norm = false;
  bool step = false;
  for (const std::string& cell : line.cells) {
    const Meaning meaning = meaning_of(std::string_view(cell).substr(0, limits::name_bytes));
    loss = loss || meaning.loss > LossFit::implied;
    grad_norm = grad_norm || meaning.grad_norm > 0;
    step = step || meaning.step != StepFit::none;
  }
  return int{loss} + int{grad_norm} + int{step};
}

DecimalMark find_decimal_mark(const SplitLines& lines, std::size_t first, char delimiter) {
  int points = 0;
  int commas = 0;
  bool any_comma = false;
  for (std::size_t i = first; i < lines.size(); ++i) {
    for (const std::string& cell : lines[i].cells) {
      const DecimalMark mark = decimal_mark_in(cell);
      points += mark == DecimalMark::point ? 1 : 0;
      commas += mark == DecimalMark::comma ? 1 : 0;
      any_comma = any_comma || (cell.find(',') != cell.npos && cell_number(cell));
    }
  }
  if (points != commas) return points > commas ? DecimalMark::point : DecimalMark::comma;
  // A spreadsheet turns to semicolons when the comma is taken.
  return delimiter == ';' && any_comma ? DecimalMark::comma : DecimalMark::unknown;
}

bool mostly_rows(const SplitLines& lines, std::size_t first, std::size_t width, char delimiter) {
  std::size_t rows = 0;
  std::size_t others = 0;
  for (std::size_t i = first; i < lines.size(); ++i) {
    if (!lines[i].comment) ++(is_row(lines[i], width, delimiter) ? rows : others);
  }
  return rows >= others;
}

// A few lines with numbers, far down in prose or source code, are no table.
bool outweighs_title(const SplitLines& lines, std::size_t first_row) {
  const auto above =
      std::count_if(lines.begin(), lines.begin() + static_cast<std::ptrdiff_t>(first_row),
                    [](const SplitLine& line) { return !line.comment; });
  return static_cast<std::size_t>(above) <= std::max(longest_title, lines.size() - first_row);
}

std::optional<TableLayout> with_header(const SplitLines& lines, char delimiter) {
  std::optional<TableLayout> best;
  std::size_t best_at = 0;
  for (std::size_t at = 0; at < lines.size(); ++at) {
    const SplitLine& line = lines[at];
    const std::size_t width = line.cells.size();
    if (2 * line.numbers >= line.filled || (width < 2 && delimiter != single_column)) continue;
    if (!mostly_rows(lines, at + 1, width, delimiter)) continue;
    const int known = count_known_columns(line);
    if (known < 2 && !outweighs_title(lines, at + 1)) continue;
    const bool has_rows = at + 1 < lines.size();
    const bool needs_names = is_loose(delimiter) || width == 1 || line.numbers > 0 || line.comment;
    if ((needs_names && known == 0) || (!has_rows && (at > 0 || needs_names || known == 0))) {
      continue;
    }
    // A line after the first row is no header, unless that row was part of a title block.
    if (best &&
        std::tuple(known, line.filled) <= std::tuple(best->known_columns, lines[best_at].filled)) {
      continue;
    }
    if (best && best->known_columns > 1 && at > best_at + 1) break;
    best = {.delimiter = delimiter,
            .header = line.cells,
            .lines_above = line.index + 1,
            .known_columns = known};
    best_at = at;
  }
  if (best) best->mark = find_decimal_mark(lines, best_at + 1, delimiter);
  return best;
}

std::optional<TableLayout> without_header(const SplitLines& lines, char delimiter) {
  const auto numeric = [](const SplitLine& line) {
    return !line.comment && line.numbers == line.cells.size();
  };
  const auto first = std::ranges::find_if(lines, numeric);
  if (first == lines.end()) return std::nullopt;
  const auto first_at = static_cast<std::size_t>(first - lines.begin());
  const std::size_t width = first->cells.size();
  if (!mostly_rows(lines, first_at, width, delimiter) || !outweighs_title(lines, first_at))
    return std::nullopt;
  const DecimalMark mark = find_decimal_mark(lines, first_at, delimiter);
  std::vector<std::vector<double>> rows;
  for (const SplitLine& line : lines) {
    if (!numeric(line) || line.cells.size() != width) continue;
    auto& row = rows.emplace_back();
    for (const std::string& cell : line.cells) row.push_back(cell_number(cell, mark).value_or(0));
  }
  // Lines such as "2,25" are numbers with a decimal comma, unless the left side counts up.
  const auto counts_up = [&] {
    return std::ranges::adjacent_find(
               rows, [](const auto& a, const auto& b) { return a[0] >= b[0]; }) == rows.end();
  };
  if (delimiter == ',' && width == 2 && mark != DecimalMark::point && !counts_up()) {
    return std::nullopt;
  }
  if (width == 1 && delimiter != single_column) return std::nullopt;
  return TableLayout{delimiter, mark, positional_names(rows), first->index};
}

}  // namespace

std::optional<TableLayout> find_table(const std::vector<std::string>& lines) {
  std::optional<TableLayout> named;
  std::optional<TableLayout> unnamed;
  for (const char delimiter : {'\t', ';', ',', '|', ' ', single_column}) {
    const auto uses_it = [&](const std::string& line) { return line.find(delimiter) != line.npos; };
    if (delimiter != single_column && std::ranges::none_of(lines, uses_it)) continue;
    const SplitLines split = split_all(lines, delimiter);
    auto layout = with_header(split, delimiter);
    if (layout && (!named || layout->known_columns > named->known_columns)) named = layout;
    if (named && named->known_columns > 1) break;
    if (!unnamed) unnamed = without_header(split, delimiter);
  }
  // A title with the word "loss" is no header for rows that have several columns.
  if (named && unnamed && named->header.size() < unnamed->header.size()) return unnamed;
  return named ? named : unnamed;
}

bool is_comment(std::string_view line) {
  if (!line.starts_with('#')) return false;
  // A spreadsheet's "#N/A" or "#DIV/0!" is a cell.
  const std::string_view cell = line.substr(0, line.find_first_of(",;\t "));
  return cell != "#N/A" && !(is_upper(char_at(cell, 1)) && cell.find_first_of("!?") != cell.npos);
}

std::string_view column_name(std::string_view cell) {
  if (cell.starts_with('#')) return trimmed(cell.substr(1));
  const bool shielded = cell.starts_with('\'') && cell.find_first_of("=+-@") == 1;
  return cell.substr(shielded ? 1 : 0);
}

}  // namespace spikeguard::logs
