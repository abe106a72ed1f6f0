#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace spikeguard::logs {

/// What the user says about a log. Whatever is left empty is worked out from its content.
struct ReadOptions {
  std::string loss;                  ///< --loss NAME; `none` reads a log without its loss
  std::string grad_norm;             ///< --grad-norm NAME, or `none`
  std::string step;                  ///< --step NAME; `none` counts rows
  std::vector<std::string> signals;  ///< --signal NAME: further columns to read
  std::string pattern;               ///< --pattern REGEX: its named groups are the columns
  std::string format;                ///< --format NAME, one of `format_names()`
  /// --where NAME=VALUE: picks one of several series. `all` reads them as one.
  std::vector<std::string> where;
  /// Columns of spikeguard's own log that are read where they are there, and are no signals.
  std::vector<std::string> asides;

  /// Gets lines for standard error, safe to print: the columns taken, then any warnings.
  std::function<void(const std::string&)> on_note;
  /// Set it to follow a growing log. It is called each time that there is nothing new to read,
  /// and should sleep a little; returning false ends the log.
  std::function<bool()> wait_for_more;
};

std::vector<std::string> format_names();

/// An empty value was not logged, which is not the same as NaN.
struct Values {
  std::optional<double> loss;
  std::optional<double> grad_norm;
  std::vector<std::optional<double>> signals;  ///< one for each of `Columns::signals`
};

/// One logged step. It has at least one value, of its own or of a rank.
struct Row : Values {
  std::int64_t step = 0;      ///< the number of rows before it, where the log has no steps
  bool restart = false;       ///< the step went backwards, or a followed file was written anew
  std::vector<Values> ranks;  ///< `Columns::ranks` entries, from `loss/rank0` and the like
  /// Only in spikeguard's own log: one for each of `ReadOptions::asides`, and the cell `events`.
  std::vector<std::optional<double>> asides;
  std::string events;
};

/// What was taken from a log. Names are the log's own text; an empty one was not found.
struct Columns {
  std::string format;
  std::string step;
  std::string loss;
  std::string grad_norm;
  /// `ReadOptions::signals` as given. In spikeguard's own log, then every other signal that has
  /// per-rank columns or a limit.
  std::vector<std::string> signals;
  int ranks = 0;         ///< 0 without per-rank columns
  bool own_log = false;  ///< written by spikeguard, so that `step` is the batch index
};

/// The training values of a log, in file order. Every call throws InputError, naming the cause,
/// for a log that cannot be read or leaves a choice open. For one thread at a time.
class LogReader {
 public:
  /// `path` is a file, a run's folder, a TensorBoard folder, or `-` for standard input. Reads
  /// ahead until the columns are clear, and throws if there is no training value.
  LogReader(const std::filesystem::path& path, ReadOptions options);
  LogReader(const LogReader&) = delete;
  LogReader& operator=(const LogReader&) = delete;
  ~LogReader();

  const Columns& columns() const;
  /// Overwrites `row`, or returns false at the end of the log.
  bool next(Row& row);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Prints the remaining rows as CSV: `step,loss,grad_norm`, then the further signals.
void write_converted(LogReader& reader, std::ostream& out);

}  // namespace spikeguard::logs
