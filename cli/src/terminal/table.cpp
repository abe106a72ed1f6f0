#include "terminal/table.hpp"

#include <algorithm>

#include "spikeguard/detail/text.hpp"

namespace spikeguard::cli {
namespace {

std::size_t characters_in(const std::string& text) {
  const auto begins_one = [](char byte) { return (byte & 0xc0) != 0x80; };
  return static_cast<std::size_t>(std::ranges::count_if(text, begins_one));
}

}  // namespace

std::string Table::line(const Cells& cells) const {
  std::string out;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const std::string cell = printable(cells[i]);
    const std::size_t width = std::max(columns[i].width, columns[i].title.size());
    const std::string padding(width - std::min(width, characters_in(cell)), ' ');
    const bool runs_on = i + 1 == cells.size() && cells.size() < columns.size();
    out += columns[i].numeric && !runs_on ? padding + cell : cell + padding;
    out += "  ";
  }
  out.erase(out.find_last_not_of(' ') + 1);
  return out + '\n';
}

std::string Table::title_line() const {
  Cells titles;
  for (const TableColumn& column : columns) titles.push_back(column.title);
  return line(titles);
}

std::string Table::text() const {
  Table fitted{.columns = columns};
  for (const Cells& cells : rows) {
    for (std::size_t i = 0; i + (cells.size() < columns.size() ? 1 : 0) < cells.size(); ++i) {
      std::size_t& width = fitted.columns[i].width;
      width = std::max(width, characters_in(printable(cells[i])));
    }
  }
  std::string out = fitted.title_line();
  for (const Cells& cells : rows) out += fitted.line(cells);
  return out;
}

}  // namespace spikeguard::cli
