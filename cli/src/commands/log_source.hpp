#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "analysis/log_reader.hpp"
#include "analysis/series.hpp"
#include "flags/guard_flags.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard::cli {

/// A log that is being read into a series. It says on standard error which columns it took.
class LogSource {
 public:
  LogSource(const std::string& path, logs::ReadOptions options);

  /// Adds a row to the series, or returns false at the end of the log.
  bool read_row();
  void read_all();

  const analysis::Series& series() const& { return series_; }
  analysis::Series series() && { return std::move(series_); }

  /// The options that the flags give. Without --config or --preset, they start from the run's own.
  GuardOptions options(GuardFlags flags) const;
  /// What the run excluded, if the log is a guarded run's own.
  const std::optional<Exclusions>& exclusions() const { return exclusions_; }
  /// The run's rank count, which can be known where the log has no per-rank columns.
  int ranks() const { return ranks_; }
  /// Which of a guarded run's verdicts its log cannot reproduce, as sentences.
  std::vector<std::string> gaps() const;

 private:
  // The file of that name in the run's folder, if the log is a guarded run's own and has one.
  std::optional<std::filesystem::path> run_file(std::string_view name) const;
  void read_run_files();

  std::filesystem::path path_;
  logs::LogReader reader_;
  logs::Row row_;
  analysis::Series series_;
  std::optional<Exclusions> exclusions_;
  int ranks_ = 1;
};

}  // namespace spikeguard::cli
