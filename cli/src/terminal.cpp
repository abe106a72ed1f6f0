#include "terminal.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <iostream>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::cli {
namespace {

using analysis::Cells;
using analysis::Table;
using analysis::TableColumn;

}  // namespace

void print(std::string_view text) { std::cout << text; }

void flush_output() {
  if (std::cout.flush()) return;
  std::cout.clear();
  throw Error(fmt::format("cannot write to standard output: {}", std::strerror(errno)));
}

void note(std::string_view line) { std::cerr << std::string(line) + '\n'; }

analysis::Progress search_progress() {
  using Clock = std::chrono::steady_clock;
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const std::chrono::milliseconds pause(on_terminal ? 100 : 1000);
  return [=, start = Clock::time_point(), shown = Clock::time_point()](std::size_t done,
                                                                       std::size_t total) mutable {
    const Clock::time_point now = Clock::now();
    if (done == 0) start = shown = now;
    const bool finished = done == total;
    if (!finished && now - shown < pause) return;
    shown = now;
    std::cerr << fmt::format("{}{} of {} settings tried in {:.1f} s{}", on_terminal ? "\r" : "",
                             analysis::with_commas(done), analysis::with_commas(total),
                             std::chrono::duration<double>(now - start).count(),
                             finished || !on_terminal ? "\n" : "");
  };
}

std::string table_line(const Table& table, const Cells& cells) {
  const std::vector<TableColumn>& columns = table.columns;
  std::string out;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const std::string cell = printable(cells[i]);
    const std::size_t width = std::max(columns[i].width, columns[i].title.size());
    const std::string padding(width - std::min(width, count_characters(cell)), ' ');
    const bool runs_on = i + 1 == cells.size() && cells.size() < columns.size();
    out += columns[i].numeric && !runs_on ? padding + cell : cell + padding;
    out += "  ";
  }
  out.erase(out.find_last_not_of(' ') + 1);
  return out + '\n';
}

std::string title_line(const Table& table) {
  Cells titles;
  for (const TableColumn& column : table.columns) titles.push_back(column.title);
  return table_line(table, titles);
}

std::string table_text(const Table& table) {
  Table fitted{.columns = table.columns};
  for (const Cells& cells : table.rows) {
    const bool runs_on = cells.size() < table.columns.size();
    for (std::size_t i = 0; i + (runs_on ? 1 : 0) < cells.size(); ++i) {
      std::size_t& width = fitted.columns[i].width;
      width = std::max(width, count_characters(printable(cells[i])));
    }
  }
  std::string out = title_line(fitted);
  for (const Cells& cells : table.rows) out += table_line(fitted, cells);
  return out;
}

std::string wrapped(std::string_view text, std::size_t indent) {
  constexpr std::size_t columns = 100;
  std::string out;
  while (text.size() + indent > columns) {
    const std::size_t space = text.rfind(' ', columns - indent);
    if (space == std::string_view::npos) break;
    out += fmt::format("{}\n{:{}}", text.substr(0, space), "", indent);
    text.remove_prefix(space + 1);
  }
  return out.append(text) + '\n';
}

}  // namespace spikeguard::cli
