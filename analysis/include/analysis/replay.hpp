#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "analysis/output.hpp"
#include "analysis/series.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/simulation.hpp"

// What the guard would have made of a run's values.

namespace spikeguard::analysis {

/// An event at its place in a log. `Event::batch` and `since_batch` hold the log's steps.
struct LoggedEvent {
  std::size_t row = 0;
  Event event;
  /// Why the guard would have raised here where the events alone would not; usually empty.
  std::string stop_reason;
  /// It comes from the guarded run's files, since its values cannot show it.
  bool is_recorded = false;
  /// `recover` would have experimented, so the action holds only if that had found nothing.
  bool is_undecided = false;
  /// What the record adds to it, such as where the run went back to.
  std::string remark;
};

/// Events that follow each other closely.
struct Incident {
  /// Indices into the events, both included.
  std::size_t first = 0;
  std::size_t last = 0;
  /// The event that is furthest past its limit, of the first signal that has any.
  std::size_t worst = 0;
  /// The strongest among the events.
  Action action = Action::observe;
};

/// What the detector on a signal's all-rank value held at each row; NaN where it held nothing.
struct Trace {
  std::vector<double> expected;
  std::vector<double> limit;
};

struct Replay {
  std::vector<LoggedEvent> events;
  std::vector<Incident> incidents;
  /// One for each of `Series::signals`, if they were asked for.
  std::vector<Trace> traces;
  /// The rows whose high value keeps coming back, ascending. Most of them have no event.
  std::vector<std::size_t> recurring_rows;

  /// The rows with at least one event.
  std::size_t flagged_rows() const;
  /// The first and the last step of an incident.
  BatchRange steps_of(const Incident& incident) const;
};

/// The guard's verdicts on a log. A signal that `options` does not name gets the defaults.
/// Throws InputError for a bad option or series.
Replay replay(const Series& series, const GuardOptions& options, bool with_traces = false);

/// How far past its limit an event is: 1 at the limit, 2 at twice its distance from the expected
/// value, infinity for a non-finite value.
double severity(const Event& event);

class RecordFollower;

/// The same as `replay`, a row at a time, for a series that is still growing.
///
/// At a restart the detectors go back to what they knew before that step, as those of a resumed
/// run do. If the first new value is a spike even so, it is another run, and they start afresh.
/// A guarded run's record says where it went back to, and what its experiments found.
class Replayer {
 public:
  /// The series must outlive this, and keep its signals.
  Replayer(const Series& series, GuardOptions options, bool with_traces = false);
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;
  ~Replayer();

  /// Judges the rows that were added since the last call.
  void catch_up();
  const Replay& result() const& { return result_; }
  Replay result() && { return std::move(result_); }

 private:
  Verdict judge(std::size_t row);
  Verdict judge_after_restart(std::size_t row);
  void keep_state_before(std::size_t row);
  void go_back(std::int64_t step);
  void start_job(std::size_t rows_to_relearn);
  void record(std::size_t row, Verdict verdict);
  void join_incident(std::size_t index);

  const Series* series_;
  GuardOptions options_;
  // The job's number for each of the series' signals.
  std::vector<std::size_t> numbers_;
  int ranks_;
  SimulatedJob job_;
  // Null unless the series is a guarded run's own.
  std::unique_ptr<RecordFollower> follower_;
  // The job's state before each batch that the run is known to go back to.
  std::map<std::int64_t, std::string> states_;
  std::size_t targets_known_ = 0;
  // The rows that lead up to the present, without those that a restart abandoned.
  std::vector<std::size_t> lineage_;
  // Where in it the job's first batch is.
  std::size_t job_start_ = 0;
  std::size_t next_row_ = 0;
  std::size_t relearnt_rows_ = 0;
  Replay result_;
};

/// The options for the signal of that name, which are added if they are not there.
SignalOptions& signal_options(GuardOptions& options, const std::string& name);

/// The objects that `replay --json` prints; docs/commands.md lists their fields.
Json event_json(const LoggedEvent& logged);
Json replay_json(const Series& series, const Replay& replay);

/// Without `all`, a long incident shows only its start, its worst event and its end.
Table event_table(const Series& series, const Replay& replay, bool all);
/// The same columns with the events from `first` on, which must be in the last incident.
Table newest_events(const Series& series, const Replay& replay, std::size_t first);
/// "skip", or "drop" where that is done to single samples, or "experiment" where that comes first.
std::string_view action_name(const LoggedEvent& logged);
/// How much was flagged and what the guard would have done, in a sentence or two.
std::string replay_summary(const Series& series, const Replay& replay);

}  // namespace spikeguard::analysis
