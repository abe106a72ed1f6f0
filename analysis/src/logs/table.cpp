#include <algorithm>
#include <set>
#include <span>
#include <tuple>

#include "logs/formats.hpp"

namespace spikeguard::logs {
namespace {

using Cells = std::vector<std::string>;

constexpr char single_column = '\n';
constexpr std::size_t longest_title = 10;

// Splits the lines of a table. With a space as the delimiter, any run of blanks separates.
class CellSplitter {
 public:
  explicit CellSplitter(char delimiter) : delimiter_(delimiter) {}

  // Trimmed and unquoted.
  const Cells& cells() const { return cells_; }
  bool inside_quotes() const { return quoted_; }

  // Returns false if a quoted cell goes on, which the next line then continues.
  bool feed(std::string_view line) {
    if (quoted_) cells_.back() += ' ';
    if (!quoted_) cells_.assign(1, {});
    if (delimiter_ == ' ') line = trimmed(line);
    bool cell_begun = quoted_;
    for (std::size_t at = 0; at < line.size(); ++at) {
      const char c = line[at];
      if (c == '"' && quoted_ && char_at(line, at + 1) == '"') {
        cells_.back() += line[at++];
      } else if (c == '"' && (quoted_ || !cell_begun)) {
        quoted_ = !quoted_;
        cell_begun = true;
      } else if (!quoted_ && (delimiter_ == ' ' ? is_blank(c) : c == delimiter_)) {
        if (delimiter_ != ' ' || cell_begun) cells_.emplace_back();
        cell_begun = false;
      } else {
        cells_.back() += c;
        cell_begun = cell_begun || !is_blank(c);
      }
    }
    if (quoted_) return false;
    for (std::string& cell : cells_) cell = trimmed(cell);
    return true;
  }

 private:
  char delimiter_;
  bool quoted_ = false;
  Cells cells_;
};

bool is_comment(std::string_view line) {
  static const Regex spreadsheet_error(R"(^#(N/A([,;\t ]|$)|[A-Z][^,;\t ]*[!?]))");
  return line.starts_with('#') && !spreadsheet_error.is_in(line);
}

// A header cell, less a comment sign before it and the quote that shields it from spreadsheets.
std::string_view column_name(std::string_view cell) {
  if (cell.starts_with('#')) return trimmed(cell.substr(1));
  const bool shielded = cell.starts_with('\'') && cell.find_first_of("=+-@") == 1;
  return cell.substr(shielded ? 1 : 0);
}

struct SplitLine {
  std::size_t index = 0;
  Cells cells;
  std::size_t filled = 0;
  std::size_t numbers = 0;
  bool comment = false;
};
using SplitLines = std::span<const SplitLine>;

// Lines whose cells are all empty, or only rule off others, are dropped.
std::vector<SplitLine> split_all(const std::vector<std::string>& lines, char delimiter) {
  std::vector<SplitLine> out;
  std::multiset<std::string> headers;
  CellSplitter splitter(delimiter);
  for (std::size_t index = 0; index < lines.size(); ++index) {
    const std::string_view text = lines[index];
    const bool comment = !splitter.inside_quotes() && is_comment(text);
    if (!splitter.feed(text.substr(comment ? 1 : 0))) continue;
    if (splitter.cells().size() > limits::names) return {};
    if (text.find_first_not_of("-=+|:,; \t") == text.npos) continue;
    SplitLine line{.index = index, .cells = splitter.cells(), .comment = comment};
    for (const std::string_view cell : line.cells) {
      line.filled += is_missing(cell) ? 0 : 1;
      line.numbers += cell_number(cell) ? 1 : 0;
    }
    // Columns under headers that take turns are several tables, which the console's reader knows.
    const bool heads_columns =
        delimiter == ' ' && line.numbers == 0 && text.find("  ") != text.npos;
    if (heads_columns && !out.empty() && out.back().numbers > 0) headers.insert(line.cells[0]);
    if (headers.size() > 3 && *headers.begin() != *headers.rbegin()) return {};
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
    const Meaning meaning = meaning_of(cell);
    loss = loss || meaning.loss > LossFit::implied;
    grad_norm = grad_norm || meaning.grad_norm > 0;
    step = step || meaning.step != StepFit::none;
  }
  return int{loss} + int{grad_norm} + int{step};
}

DecimalMark find_decimal_mark(SplitLines lines, char delimiter) {
  int lead_of_points = 0;
  bool any_comma = false;
  for (const SplitLine& line : lines) {
    for (const std::string& cell : line.cells) {
      const DecimalMark mark = decimal_mark_in(cell);
      lead_of_points += int{mark == DecimalMark::point} - int{mark == DecimalMark::comma};
      any_comma = any_comma || (cell.find(',') != cell.npos && cell_number(cell));
    }
  }
  if (lead_of_points != 0) return lead_of_points > 0 ? DecimalMark::point : DecimalMark::comma;
  // A spreadsheet turns to semicolons when the comma is taken.
  return delimiter == ';' && any_comma ? DecimalMark::comma : DecimalMark::unknown;
}

bool mostly_rows(SplitLines lines, std::size_t width, char delimiter) {
  const auto row = [&](const SplitLine& line) { return is_row(line, width, delimiter); };
  return 2 * std::ranges::count_if(lines, row) >=
         std::ranges::count(lines, false, &SplitLine::comment);
}

// A few lines with numbers, far down in prose or source code, are no table.
bool outweighs_title(SplitLines lines, std::size_t first_row) {
  const std::size_t above = std::ranges::count(lines.first(first_row), false, &SplitLine::comment);
  return above <= std::max(longest_title, lines.size() - first_row);
}

std::optional<TableLayout> with_header(SplitLines lines, char delimiter) {
  std::optional<TableLayout> best;
  std::size_t best_at = 0;
  for (std::size_t at = 0; at < lines.size(); ++at) {
    const SplitLine& line = lines[at];
    const std::size_t width = line.cells.size();
    if (2 * line.numbers >= line.filled || (width < 2 && delimiter != single_column)) continue;
    if (!mostly_rows(lines.subspan(at + 1), width, delimiter)) continue;
    const int known = count_known_columns(line);
    if (known < 2 && !outweighs_title(lines, at + 1)) continue;
    const bool has_rows = at + 1 < lines.size();
    const bool needs_names = is_loose(delimiter) || width == 1 || line.numbers > 0 || line.comment;
    if (needs_names && known == 0) continue;
    if (!has_rows && (at > 0 || needs_names || known == 0)) continue;
    // A line after the first row is no header, unless that row was part of a title block.
    const std::tuple score(known, line.filled);
    if (best && score <= std::tuple(best->known_columns, lines[best_at].filled)) continue;
    if (best && best->known_columns > 1 && at > best_at + 1) break;
    best = {.delimiter = delimiter,
            .header = line.cells,
            .lines_above = line.index + 1,
            .known_columns = known};
    best_at = at;
  }
  if (best) best->mark = find_decimal_mark(lines.subspan(best_at + 1), delimiter);
  return best;
}

std::optional<TableLayout> without_header(SplitLines lines, char delimiter) {
  const auto numeric = [](const SplitLine& line) {
    return !line.comment && line.numbers == line.cells.size();
  };
  const auto first = std::ranges::find_if(lines, numeric);
  if (first == lines.end()) return std::nullopt;
  const auto first_at = static_cast<std::size_t>(first - lines.begin());
  const std::size_t width = first->cells.size();
  if (!mostly_rows(lines.subspan(first_at), width, delimiter)) return std::nullopt;
  if (!outweighs_title(lines, first_at)) return std::nullopt;
  const DecimalMark mark = find_decimal_mark(lines.subspan(first_at), delimiter);
  std::vector<std::vector<double>> rows;
  for (const SplitLine& line : lines) {
    if (!numeric(line) || line.cells.size() != width) continue;
    auto& row = rows.emplace_back();
    for (const std::string& cell : line.cells) row.push_back(cell_number(cell, mark).value_or(0));
  }
  // Lines such as "2,25" are numbers with a decimal comma, unless the left side counts up.
  const auto stalls = [](const auto& a, const auto& b) { return a[0] >= b[0]; };
  const bool counts_up = std::ranges::adjacent_find(rows, stalls) == rows.end();
  if (delimiter == ',' && width == 2 && mark != DecimalMark::point && !counts_up) return {};
  if (width == 1 && delimiter != single_column) return std::nullopt;
  return TableLayout{delimiter, mark, positional_names(rows), first->index};
}

// The columns of spikeguard's own log go by their exact names, which a spreadsheet may have turned
// into "LOSS" or "Grad Norm".
void restore_own_names(std::vector<std::string>& header) {
  if (std::ranges::count(header, own_version_column) > 0) return;
  std::vector<std::string> restored = header;
  for (std::string& name : restored) {
    name = lowered(name);
    std::ranges::replace(name, ' ', '_');
  }
  if (std::ranges::count(restored, own_version_column) > 0) header = std::move(restored);
}

class TableSource final : public LineSource {
 public:
  TableSource(std::unique_ptr<Input> input, TableLayout layout, Context& context)
      : LineSource(std::move(input), context),
        layout_(std::move(layout)),
        splitter_(layout_.delimiter) {
    restore_own_names(layout_.header);
    set_header(layout_.header);
  }

  bool next(Record& record) override {
    for (std::string_view line; lines_.next(line);) {
      if (layout_.lines_above > 0) {
        --layout_.lines_above;
        continue;
      }
      if (!splitter_.inside_quotes()) {
        if (is_comment(line)) continue;
        row_line_ = lines_.number();
        row_bytes_ = 0;
      }
      if (splitter_.feed(line) && read_row(record)) return true;
      row_bytes_ += line.size();
      if (splitter_.inside_quotes() && row_bytes_ > limits::line_bytes) break;
    }
    if (!splitter_.inside_quotes()) return false;
    if (row_bytes_ > limits::line_bytes || (lines_.ended() && lines_.number() > row_line_ + 1)) {
      fail("line {} opens a quote that is never closed", row_line_);
    }
    if (lines_.ended()) context_.notes.warn_cut_off();
    return false;
  }

 private:
  void set_header(const Cells& cells) {
    columns_.clear();
    named_.clear();
    for (const std::string_view cell : cells) {
      const std::string_view name = column_name(cell);
      const std::size_t place = columns_.size() + 1;
      NameId id = context_.names.id(name.empty() ? fmt::format("column {}", place) : name);
      // The number in front keeps the name's meaning, so that the user is asked which is meant.
      if (named_.contains(id)) id = context_.names.id(fmt::format("column {}/{}", place, name));
      named_.insert(id);
      columns_.push_back(id);
    }
  }

  // A run that was resumed may append its header again, with other columns.
  bool is_header(const Cells& cells) const {
    const auto known = std::ranges::count_if(cells, [&](std::string_view cell) {
      const auto id = context_.names.find(column_name(cell));
      return id && named_.contains(*id);
    });
    return 2 * static_cast<std::size_t>(known) >= std::min(cells.size(), columns_.size()) &&
           (cells.size() > 1 || columns_.size() == 1);
  }

  static bool is_total(const Cells& cells) {
    static const WordSet words("total totals sum mean average avg min max");
    const auto first = std::ranges::find_if(cells, [](auto& cell) { return !cell.empty(); });
    return first != cells.end() && is_letter(first->front()) && words(lowered(*first));
  }

  bool read_row(Record& record) {
    const Cells& cells = splitter_.cells();
    if (lines_.open_ended() && cells.size() < columns_.size()) {
      context_.notes.warn_cut_off();
      return false;
    }
    if (std::ranges::none_of(cells, [](auto& cell) { return cell_number(cell).has_value(); })) {
      skip_text(cells);
      return false;
    }
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (i < columns_.size()) {
        const bool ends_file = lines_.open_ended() && i + 1 == cells.size();
        builder_.add_cell(columns_[i], cells[i], layout_.mark, ends_file);
      } else if (!cells[i].empty()) {
        fail(
            "line {} has {} cells, but the table has {} columns. Two rows may have run together, "
            "or a cell holds the separator without quotes",
            row_line_, cells.size(), columns_.size());
      }
    }
    if (is_total(cells)) builder_.set_phase(Phase::summary);
    const bool has_text = !builder_.so_far().texts.empty();
    return builder_.finish(record, row_line_) || has_text;
  }

  void skip_text(const Cells& cells) {
    const auto text = std::ranges::find_if(cells, [](std::string_view cell) {
      return !is_missing(cell) && cell.find_first_not_of("-=+:") != cell.npos;
    });
    if (text == cells.end()) return;
    if (is_header(cells)) return set_header(cells);
    context_.notes.warn("left out rows without a number, such as line {}: {}", row_line_,
                        shown(*text));
  }

  TableLayout layout_;
  CellSplitter splitter_;
  std::vector<NameId> columns_;
  std::set<NameId> named_;
  std::int64_t row_line_ = 0;
  std::size_t row_bytes_ = 0;
};

}  // namespace

std::optional<TableLayout> find_table(const std::vector<std::string>& lines) {
  std::optional<TableLayout> named;
  std::optional<TableLayout> unnamed;
  for (const char delimiter : {'\t', ';', ',', '|', ' ', single_column}) {
    const auto uses_it = [&](const std::string& line) { return line.find(delimiter) != line.npos; };
    if (delimiter != single_column && std::ranges::none_of(lines, uses_it)) continue;
    const std::vector<SplitLine> split = split_all(lines, delimiter);
    auto layout = with_header(split, delimiter);
    if (layout && (!named || layout->known_columns > named->known_columns)) named = layout;
    if (named && named->known_columns > 1) break;
    if (!unnamed) unnamed = without_header(split, delimiter);
  }
  // A title with the word "loss" is no header for rows that have several columns.
  if (named && unnamed && named->header.size() < unnamed->header.size()) return unnamed;
  return named ? named : unnamed;
}

std::unique_ptr<Source> read_table(std::unique_ptr<Input> input, Context& context) {
  std::optional<TableLayout> layout = find_table(input->first_lines());
  if (!layout) fail("its first lines hold no table with numbers");
  return std::make_unique<TableSource>(std::move(input), *std::move(layout), context);
}

}  // namespace spikeguard::logs
