#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "analysis/log_reader.hpp"
#include "analysis/tune.hpp"

// Replay, tune and the report on a run's files. Unlike the other headers, this needs the log
// readers and the report's page: link `spikeguard_logged_run`.

namespace spikeguard::analysis {

/// A log that is being read into a series. If it is a guarded run's own, the other files of the
/// run's folder are found too. Every call throws InputError for a file that cannot be used.
class LoggedRun {
 public:
  /// `read.on_note` must be set, and also gets the warnings about those other files.
  LoggedRun(const std::string& path, const logs::ReadOptions& read);

  /// Adds a row to the series, or returns false at the end of the log.
  bool read_row();
  void read_all();

  const Series& series() const& { return series_; }
  Series series() && { return std::move(series_); }

  /// The options that the run had, if it kept them.
  std::optional<std::filesystem::path> options_file() const { return run_file("options.json"); }
  /// The log's signals besides the loss and the gradient norm.
  std::vector<std::string> further_signals() const;
  const std::optional<Exclusions>& exclusions() const { return exclusions_; }
  /// The run's rank count, which can be known where the log has no per-rank columns.
  int ranks() const { return ranks_; }
  /// Which of a guarded run's verdicts its log cannot reproduce, as sentences.
  std::vector<std::string> gaps() const;

 private:
  std::optional<std::filesystem::path> run_file(std::string_view name) const;

  std::filesystem::path path_;
  logs::LogReader reader_;
  logs::Row row_;
  Series series_;
  std::optional<Exclusions> exclusions_;
  int ranks_ = 1;
};

/// The options to judge a run with. It is called before the run's rows are read.
using OptionsOf = std::function<GuardOptions(const LoggedRun&)>;

/// Tunes on logs. A guarded run brings its rank count and its detectors, and unless
/// `count_excluded` is set, the batches that it skipped are its known faults.
Tuning tune_logs(const std::vector<std::string>& paths, const logs::ReadOptions& read,
                 const OptionsOf& options_of, TuneRequest request, bool count_excluded);

struct ReportRequest {
  /// The exclusions to mark, in place of the run's own.
  std::optional<std::string> excluded;
  /// Leaves out the trade-off between false alarms and the smallest spike.
  bool no_tuning = false;
  double max_alarms = TuneRequest{}.max_alarms;
  /// A plotly.min.js to use in place of the built-in one.
  std::optional<std::string> plotly;
  Progress progress;
};

struct Report {
  /// One HTML file that loads nothing else.
  std::string page;
  /// The replay in a sentence or two.
  std::string summary;
};

Report report_log(const std::string& path, const logs::ReadOptions& read,
                  const OptionsOf& options_of, const ReportRequest& request);

}  // namespace spikeguard::analysis
