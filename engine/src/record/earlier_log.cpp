#include "record/earlier_log.hpp"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "record/earlier_files.hpp"
#include "record/metrics_text.hpp"
#include "spikeguard/detail/run_folder.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

// Each is read whole, and a job that keeps failing repeats one of its last few logs.
constexpr std::size_t most_logs_compared = 8;

// `places` has, for each value column of `row`, its place among those of `other`.
bool row_is_within(std::string_view row, const MetricsText& log, std::string_view other_row,
                   const MetricsText& other, const std::vector<std::size_t>& places) {
  const auto cells = raw_metrics_cells(row);
  const auto others = raw_metrics_cells(other_row);
  const std::size_t count = log.value_columns.size();
  const std::size_t other_count = other.value_columns.size();
  if (cells[1] != others[1]) return false;
  // A restart passes over the batches that were skipped, and that says nothing new.
  const std::string_view events = cells[2 + count];
  if (events.starts_with("excluded")) return true;
  for (std::size_t column = 0; column < count; ++column) {
    const std::string_view cell = cells[2 + column];
    // No two starts take the same time.
    if (cell.empty() || log.value_columns[column] == "step_time") continue;
    if (places[column] == other_count || cell != others[2 + places[column]]) return false;
  }
  return events == others[2 + other_count];
}

// Whether `log` holds nothing that `other` lacks.
bool log_is_within(const MetricsText& log, const MetricsText& other) {
  std::vector<std::size_t> places;
  places.reserve(log.value_columns.size());
  for (const std::string_view column : log.value_columns) {
    places.push_back(std::ranges::find(other.value_columns, column) - other.value_columns.begin());
  }
  auto next = other.lines.begin();
  for (const MetricsLine& line : log.lines) {
    next = std::find_if(next, other.lines.end(), [&](const MetricsLine& each) {
      return line.is_row && each.is_row ? each.batch == line.batch : each.text == line.text;
    });
    if (next == other.lines.end()) return false;
    const bool are_rows = line.is_row && next->is_row;
    if (are_rows && !row_is_within(line.text, log, next->text, other, places)) return false;
    ++next;
  }
  return true;
}

}  // namespace

std::optional<std::filesystem::path> keep_earlier_log(const std::filesystem::path& file,
                                                      std::int64_t batch, Files& files) {
  const std::string bytes = files.exists(file) ? files.read(file) : "";
  if (bytes.empty()) return std::nullopt;
  const std::string text = to_plain_utf8(bytes);
  const MetricsText log = parse_metrics(text, file);
  const auto is_dropped = [&](const MetricsLine& line) { return line.batch >= batch; };
  if (std::ranges::none_of(log.lines, is_dropped)) return std::nullopt;

  EarlierFiles earlier(file, files);
  std::vector<std::filesystem::path> copies = earlier.newest_first();
  copies.resize(std::min(copies.size(), most_logs_compared));
  std::optional<std::filesystem::path> outgrown;
  for (const std::filesystem::path& copy : copies) {
    try {
      const std::string kept_text = to_plain_utf8(files.read(copy));
      const MetricsText kept = parse_metrics(kept_text, copy);
      if (log_is_within(log, kept)) return copy;
      if (copy == copies.front() && log_is_within(kept, log)) outgrown = copy;
    } catch (const Error&) {
      // A copy that cannot be read vouches for nothing.
      continue;
    }
  }
  if (!outgrown) return earlier.add(bytes);
  files.replace(*outgrown, bytes);
  return outgrown;
}

std::filesystem::path abandoned_rows_file(int number) {
  return fmt::format("earlier/abandoned-{}.csv", number);
}

void keep_abandoned_rows(const std::filesystem::path& file, std::int64_t batch, int number,
                         Files& files) {
  const std::string text = to_plain_utf8(files.read(file));
  const MetricsText log = parse_metrics(text, file);
  const std::vector<std::string> columns(log.value_columns.begin(), log.value_columns.end());
  std::string kept = metrics_header(columns);
  bool has_version = false;
  for (const MetricsLine& line : log.lines) {
    if (!line.is_row || *line.batch < batch) continue;
    kept += line.text;
    if (!std::exchange(has_version, true) && !line.has_version) {
      kept += std::to_string(metrics_version);
    }
    kept += '\n';
  }
  const std::filesystem::path copy = file.parent_path() / abandoned_rows_file(number);
  files.create_folders(copy.parent_path());
  files.replace(copy, kept);
}

}  // namespace spikeguard
