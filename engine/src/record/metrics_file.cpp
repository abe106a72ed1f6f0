#include "record/metrics_file.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

constexpr std::int64_t metrics_version = 1;
constexpr std::string_view metrics_leading_columns = "batch,step,";
constexpr std::string_view metrics_trailing_columns = "events,spikeguard_format";
constexpr std::size_t metrics_fixed_columns = 4;

// Takes the first line off `text`. No cell that is written here holds a line break.
std::string_view take_metrics_line(std::string_view& text) {
  std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  if (line.ends_with('\r')) line.remove_suffix(1);
  return line;
}

// The cells as they are written, with their quotes.
std::vector<std::string_view> raw_metrics_cells(std::string_view line) {
  std::vector<std::string_view> cells;
  bool quoted = false;
  std::size_t start = 0;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '"') quoted = !quoted;
    if (line[at] != ',' || quoted) continue;
    cells.push_back(line.substr(start, at - start));
    start = at + 1;
  }
  cells.push_back(line.substr(start));
  return cells;
}

// Also as a spreadsheet or data frame may have saved it: quoted, padded, or 17.0 for 17.
std::optional<std::int64_t> metrics_index(std::string_view cell) {
  cell.remove_prefix(std::min(cell.size(), cell.find_first_not_of(" \"")));
  cell = cell.substr(0, cell.find_last_not_of(" \"") + 1);
  const std::size_t point = cell.find_last_not_of('0');
  const bool zero_fraction = point != std::string_view::npos && cell[point] == '.';
  return parse_digits(zero_fraction ? cell.substr(0, point) : cell);
}

std::string metrics_number(double value) {
  // fmt would keep the sign of a NaN.
  return std::isnan(value) ? "nan" : fmt::format("{}", value);
}

}  // namespace

MetricsFile::MetricsFile(std::filesystem::path file, std::int64_t batch, Files& files)
    : path_(std::move(file)), files_(&files), file_(files.open(path_)) {
  const std::string bytes = files_->read(path_);
  const std::string kept = bytes.empty() ? header() : keep_rows_before(to_plain_utf8(bytes), batch);
  if (!bytes.starts_with(kept)) {
    start_over_with(kept);
  } else if (kept.size() < bytes.size()) {
    file_->truncate(kept.size());
    file_->sync();
  }
}

std::string MetricsFile::header() const {
  std::string line(metrics_leading_columns);
  for (const std::string& column : value_columns_) line.append(column).append(",");
  return line.append(metrics_trailing_columns).append("\n");
}

void MetricsFile::read_header(std::string_view line) {
  if (!line.starts_with(metrics_leading_columns) ||
      !line.ends_with(fmt::format(",{}", metrics_trailing_columns))) {
    throw InputError(fmt::format(
        "{} is not a log that this spikeguard can go on with: it begins with \"{}\", not with "
        "\"{}...,{}\". Move it away, or choose another output folder",
        printable(path_.native()), excerpt(line), metrics_leading_columns,
        metrics_trailing_columns));
  }
  const auto cells = raw_metrics_cells(line);
  for (std::size_t cell = 2; cell + 2 < cells.size(); ++cell) add_column(std::string(cells[cell]));
}

void MetricsFile::add_column(std::string column) {
  place_by_column_.try_emplace(column, value_columns_.size());
  value_columns_.push_back(std::move(column));
}

std::string MetricsFile::keep_rows_before(std::string_view text, std::int64_t batch) {
  const bool last_line_ended = text.ends_with('\n');
  read_header(take_metrics_line(text));
  std::string kept = header();
  while (!text.empty()) {
    const std::string_view line = take_metrics_line(text);
    // After a power cut, NULs stand where data had not reached the disk.
    if (line.empty() || line.find('\0') != std::string_view::npos) continue;
    const auto cells = raw_metrics_cells(line);
    const bool whole = cells.size() == value_columns_.size() + metrics_fixed_columns;
    if (!whole && text.empty() && !last_line_ended) continue;
    const auto version = whole ? metrics_index(cells.back()) : std::nullopt;
    if (version > metrics_version) {
      throw InputError(fmt::format(
          "{} has format version {}, and this spikeguard reads up to {}; upgrade spikeguard",
          printable(path_.native()), *version, metrics_version));
    }
    // A line without a batch is a person's, and stays.
    if (metrics_index(cells.front()) >= batch) continue;
    has_version_ = has_version_ || version.has_value();
    kept.append(line).append("\n");
  }
  return kept;
}

void MetricsFile::pad_rows(std::size_t old_value_count) {
  const std::string bytes = files_->read(path_);
  std::string_view rest = bytes;
  take_metrics_line(rest);
  std::string text = header();
  while (!rest.empty()) {
    const std::string_view line = take_metrics_line(rest);
    const auto cells = raw_metrics_cells(line);
    const std::size_t start = text.size();
    text.append(line).append("\n");
    if (cells.size() != old_value_count + metrics_fixed_columns) continue;
    const auto events_at = static_cast<std::size_t>(cells[cells.size() - 2].data() - line.data());
    text.insert(start + events_at, value_columns_.size() - old_value_count, ',');
  }
  start_over_with(text);
}

void MetricsFile::start_over_with(std::string_view text) {
  files_->replace(path_, text);
  file_ = files_->open(path_);
}

void MetricsFile::write(const LogRow& row) {
  const std::size_t old_value_count = value_columns_.size();
  std::vector<std::string> cells(old_value_count);
  for (const auto& [name, value] : row.values) {
    const std::string column = csv_text(name);
    if (!place_by_column_.contains(column)) {
      add_column(column);
      cells.emplace_back();
    }
    cells[place_by_column_.at(column)] = metrics_number(value);
  }
  if (value_columns_.size() > old_value_count) pad_rows(old_value_count);

  std::string line = fmt::format("{},{},", row.batch, row.step ? fmt::to_string(*row.step) : "");
  for (const std::string& cell : cells) line.append(cell).append(",");
  line += fmt::format("{},{}\n", csv_text(row.events),
                      has_version_ ? "" : fmt::to_string(metrics_version));
  file_->append(line);
  has_version_ = true;
}

void MetricsFile::sync() {
  file_->sync();
  files_->sync_name(path_);
}

}  // namespace spikeguard
