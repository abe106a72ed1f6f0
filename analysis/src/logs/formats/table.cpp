#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "logs/formats/cells.hpp"
#include "logs/formats/formats.hpp"
#include "logs/limits.hpp"
#include "logs/lines.hpp"
#include "logs/strings.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

class TableSource final : public Source {
 public:
  TableSource(std::unique_ptr<Input> input, TableLayout layout, Context& context)
      : context_(context),
        lines_(std::move(input), context.notes),
        layout_(std::move(layout)),
        splitter_(layout_.delimiter),
        builder_(context) {
    set_header({layout_.header.begin(), layout_.header.end()});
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
      }
      if (splitter_.feed(line)) {
        if (read_row(record)) return true;
      } else if (splitter_.bytes() > limits::line_bytes) {
        fail_on_open_quote();
      }
    }
    if (lines_.ended() && splitter_.inside_quotes()) {
      if (lines_.number() > row_line_ + 1) fail_on_open_quote();
      context_.notes.warn_cut_off();
    }
    return false;
  }

  bool ended() const override { return lines_.ended(); }

 private:
  using Cells = std::vector<std::string_view>;

  [[noreturn]] void fail_on_open_quote() const {
    throw InputError(fmt::format("line {} opens a quote that is never closed", row_line_));
  }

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
    const auto first = std::ranges::find_if(cells, [](auto cell) { return !cell.empty(); });
    return first != cells.end() && is_letter(first->front()) && words(lowered(*first));
  }

  bool read_row(Record& record) {
    const Cells& cells = splitter_.cells();
    if (lines_.open_ended() && cells.size() < columns_.size()) {
      context_.notes.warn_cut_off();
      return false;
    }
    if (std::ranges::none_of(cells, [](auto cell) { return cell_number(cell).has_value(); })) {
      skip_text(cells);
      return false;
    }
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (i < columns_.size()) {
        const bool ends_file = lines_.open_ended() && i + 1 == cells.size();
        builder_.add_cell(columns_[i], cells[i], layout_.mark, ends_file);
      } else if (!cells[i].empty()) {
        throw InputError(fmt::format(
            "line {} has {} cells, but the table has {} columns. Two rows may have run together, "
            "or a cell holds the separator without quotes",
            row_line_, cells.size(), columns_.size()));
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
    if (is_header(cells)) {
      set_header(cells);
    } else {
      context_.notes.warn("text", fmt::format("left out rows without a number, such as line {}: {}",
                                              row_line_, shown(*text)));
    }
  }

  Context& context_;
  Lines lines_;
  TableLayout layout_;
  CellSplitter splitter_;
  RecordBuilder builder_;
  std::vector<NameId> columns_;
  std::set<NameId> named_;
  std::int64_t row_line_ = 0;
};

}  // namespace

std::unique_ptr<Source> read_table(std::unique_ptr<Input> input, TableLayout layout,
                                   Context& context) {
  return std::make_unique<TableSource>(std::move(input), std::move(layout), context);
}

}  // namespace spikeguard::logs
