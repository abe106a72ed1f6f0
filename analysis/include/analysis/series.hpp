#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/run_folder.hpp"

// A run's values in memory.

namespace spikeguard::analysis {

/// One entry per row. An empty one was not logged, which is not the same as NaN.
using Column = std::vector<std::optional<double>>;

struct SignalSeries {
  /// "loss", "grad_norm", or a name of the user's.
  std::string name;
  /// The all-rank value.
  Column values;
  /// Each rank's own value; no columns where they were not logged.
  std::vector<Column> ranks;
};

/// A rollback, or a return of `recover`.
struct Return {
  /// Its line in the record.
  std::size_t line = 0;
  std::int64_t to_batch = 0;
  /// Among all that the record has, from 1.
  int number = 1;
  /// The row whose verdict it was. It has no values where the abandoned rows were not kept.
  std::size_t row = 0;
};

/// The columns of a guarded run's log that are not judged, in the order of `aside_columns`.
enum class Aside { step, validation, rate, scheduled_rate, probe, older_probe };
inline constexpr auto aside_columns = std::to_array<std::string_view>(
    {"step", "val_loss", rate_column, scheduled_rate_column, probe_column, older_probe_column});

/// What a guarded run's files say beside the values that it judged.
struct OwnRun {
  /// Empty where the files were not found in a run's folder.
  std::filesystem::path folder;
  ExclusionRecord record;
  std::optional<RunStatus> status;
  /// What its options.json holds, with `recover` as the run had it.
  std::optional<GuardOptions> options;
  /// It is a run of `spikeguard-train`.
  bool is_of_the_example = false;

  /// For each line of the record, whether a later start has set it aside as another run's.
  std::vector<bool> is_of_another_run;
  /// The lines that sent the run back, less those and less any that a person took back.
  std::vector<Return> all_returns;
  /// Those of them whose rows have been read.
  std::vector<Return> returns;
  /// By row, for those whose cell `events` is not empty.
  std::map<std::size_t, ShortEvents> notes;
  /// One value for each row, NaN where there is none.
  std::array<std::vector<double>, aside_columns.size()> asides;

  void set_record(ExclusionRecord given);
  const std::vector<double>& operator[](Aside aside) const {
    return asides.at(static_cast<std::size_t>(aside));
  }
  const Exclusions& exclusions() const { return record.exclusions; }
  /// Null for a rollback.
  const RecoveryLine* recovery_of(const Return& back) const;
  /// What sent the run back. A line that was typed by hand may leave it without a signal.
  const Event& trouble_of(const Return& back) const;
  bool is_in_place(const Return& back) const;
  /// Whether the guard was free to act, and did not only watch.
  bool acted() const { return !status || (status->enabled && !status->watch); }
};

/// A run's log in memory. A guarded run's rows stand in the order in which they were run, with
/// those that it abandoned.
struct Series {
  /// For messages.
  std::string name;
  std::vector<std::int64_t> steps;
  /// The rows at which the run went back to an earlier step, ascending.
  std::vector<std::size_t> restarts;
  std::vector<SignalSeries> signals;
  /// The `steps` are batch indices, as in a guarded run's own log.
  bool counts_batches = false;
  std::optional<OwnRun> own;

  std::size_t rows() const { return steps.size(); }
  /// What a row is called.
  const char* unit() const { return counts_batches ? "batch" : "step"; }
  const char* units() const { return counts_batches ? "batches" : "steps"; }
  /// The rank count of the per-rank columns; 1 without any.
  int ranks() const;
  bool restarts_at(std::size_t row) const;
};

/// The series that a log with these all-rank columns gives: the loss and the gradient norm come
/// first, a step with no value is no row, and a step that goes backwards is a restart.
/// Throws InputError if a column has not one entry for each step, or a name comes twice.
Series series_from_columns(std::string name, const std::vector<std::int64_t>& steps,
                           std::vector<std::pair<std::string, Column>> columns);
/// Throws the same.
void check_series(const Series& series);

/// The rows of a series, ascending, by what became of them.
struct Histories {
  /// What the run's weights were made from. All rows, if it never went back.
  std::vector<std::size_t> kept;
  /// For each of `OwnRun::returns`.
  std::vector<std::vector<std::size_t>> abandoned;
};
Histories histories_of(const Series& series);

/// The kept rows as a plain log. Its detectors start afresh at a change that was announced.
Series kept_series(Series series);

}  // namespace spikeguard::analysis
