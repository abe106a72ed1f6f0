#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "record/run_log.hpp"
#include "storage/files.hpp"

namespace spikeguard {

/// Writes metrics.csv, as docs/formats/metrics.md describes. After a failure, open it afresh.
class MetricsFile {
 public:
  /// Drops the rows of `batch` and later, and what a crash left half written. Throws InputError,
  /// with the file left as it was, if it is another program's or a newer version's.
  MetricsFile(std::filesystem::path file, std::int64_t batch, Files& files);

  void write(const LogRow& row);
  void sync();

 private:
  std::string header() const;
  std::string keep_rows_before(std::string_view text, std::int64_t batch);
  void read_header(std::string_view line);
  void add_column(std::string column);
  void pad_rows(std::size_t old_value_count);
  void start_over_with(std::string_view text);

  std::filesystem::path path_;
  Files* files_;
  std::unique_ptr<AppendFile> file_;
  // The header's cells between `step` and `events`.
  std::vector<std::string> value_columns_;
  std::unordered_map<std::string, std::size_t> place_by_column_;
  bool has_version_ = false;
};

}  // namespace spikeguard
