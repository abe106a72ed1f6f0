#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "analysis/log_reader.hpp"
#include "analysis/story.hpp"
#include "analysis/tune.hpp"

// Replay, tune and the report on a run's files. Unlike the other headers, this needs the log
// readers and the report's page: link `spikeguard_logged_run`.

namespace spikeguard::analysis {

struct AbandonedRows;

/// A log that is being read into a series. If it is a guarded run's own, the other files of the
/// run's folder are found too. Every call throws InputError for a file that cannot be used.
class LoggedRun {
 public:
  /// `read.on_note` must be set, and also gets the warnings about those other files.
  /// `folder` is its `read_run_folder`, if the caller has that already.
  LoggedRun(const std::string& path, const logs::ReadOptions& read, const OwnRun* folder = nullptr);

  /// Adds a row to the series, and before it those that the run abandoned on its way there.
  /// Returns false at the end of the log.
  bool read_row();
  void read_all();

  const Series& series() const& { return series_; }
  Series series() && { return std::move(series_); }

  /// The options that the run had, if it kept them.
  std::optional<std::filesystem::path> options_file() const;
  /// The log's signals besides the loss and the gradient norm.
  std::vector<std::string> further_signals() const;
  /// The run's rank count, which can be known where the log has no per-rank columns.
  int ranks() const;
  /// What to keep in mind about a guarded run's replay, as sentences.
  std::vector<std::string> caveats() const;

 private:
  void append(const logs::Row& row, const logs::Columns& columns);
  void reread_record();
  void append_returns_before(std::int64_t batch);
  void append_return();
  std::shared_ptr<const AbandonedRows> abandoned_by(std::size_t index);

  logs::ReadOptions read_;
  logs::LogReader reader_;
  logs::Row row_;
  Series series_;
  std::size_t rows_handed_out_ = 0;
  // The first batch that the present attempt has no row for yet.
  std::int64_t next_batch_ = 0;
  std::map<std::size_t, std::shared_ptr<const AbandonedRows>> abandoned_;
  // While following: the record's size, and how many of its returns have cut the log by now.
  std::uintmax_t record_size_ = 0;
  std::size_t returns_in_log_ = 0;
};

/// What a run's folder, or the one around a file, holds beside its log. A status that cannot be
/// read is only a warning.
OwnRun read_run_folder(const std::filesystem::path& path, const Notify& warn);

/// For `inspect`: an excluded-batches file or a run's folder, with the log if there is one that can
/// be read. The series always has its `own`.
Series read_recorded_run(const std::filesystem::path& path, const Notify& warn);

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
  Story story;
  /// The replay in a sentence or two.
  std::string summary;
};

Report report_log(const std::string& path, const logs::ReadOptions& read,
                  const OptionsOf& options_of, const ReportRequest& request);

}  // namespace spikeguard::analysis
