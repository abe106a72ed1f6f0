#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/detector.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {

/// What the guard does about an event, mildest first. The strongest among a batch's events wins.
enum class Action { observe, clip, zero, skip, rollback, raise };

/// Why the loop should end here.
enum class Stop { none, end_of_data, uneven_data, requested };

/// What the option `recover` has found a trouble to come from; see docs/recovery.md.
enum class Cause { hardware, samples, data, state, recipe };

/// Batch indices from `first` to `last`, both included.
struct BatchRange {
  std::int64_t first = 0;
  std::int64_t last = 0;

  bool operator==(const BatchRange&) const = default;
};

/// Something wrong with one signal in one batch.
struct Event {
  EventKind kind = EventKind::spike;
  /// "loss", "grad_norm", a signal of yours, or "weights" for any of the model's or optimizer's
  /// state. Empty for a batch that the program has dropped itself.
  std::string signal;
  Action action = Action::observe;
  std::int64_t batch = 0;
  /// Where a drift or level shift began; otherwise `batch`.
  std::int64_t since_batch = 0;
  /// These three are the worst rank's, or those of the mean where only the mean was flagged.
  double value = 0;
  double expected = 0;
  double limit = 0;
  /// The ranks that flagged it; all ranks where only their mean was flagged.
  std::vector<int> ranks;
  /// The worst rank's host; empty where only the mean was flagged.
  std::string host;
  /// The first micro-batch with a non-finite value, counted from 0, where there were several.
  std::optional<int> micro_batch;
  /// The first parameter with a non-finite gradient, or those that hold most of the norm.
  std::string parameters;
  /// Where the first NaN or infinity was born, if the batch was run again to find out.
  std::string origin;
  /// It did not come back when the batch was run again, which points at hardware or a race.
  bool transient = false;
  /// What to do next; empty where nothing is needed.
  std::string remedy;
  /// Under `recover`, where the trouble came from.
  std::optional<Cause> cause = {};
  /// Above 0, the action applies to so many samples and not to their batch. Only `on_event` gets
  /// such an event.
  std::int64_t dropped_samples = 0;
};

/// A return to a checkpoint from before the trouble began.
struct Rollback {
  /// The position of the checkpoint to load.
  std::int64_t to_batch = 0;
  /// A return under `recover` that reads the data again excludes nothing, and `last` is then below
  /// `first`.
  BatchRange excluded;
  /// 1 for the first try at this trouble.
  int attempt = 1;
  /// The learning rate is multiplied by `lr_scale` for `lr_batches` batches after `excluded`.
  double lr_scale = 1;
  std::int64_t lr_batches = 0;
};

/// The guard's decision on one batch. It is the same on every rank.
struct Verdict {
  std::int64_t batch = 0;
  /// Whether the optimizer steps on this batch.
  bool applied = false;
  /// The strongest action among the events; `observe` where there are none.
  Action action = Action::observe;
  std::vector<Event> events;
  /// The weighted mean of the finite losses of all ranks; NaN where there are none.
  double loss = 0;
  /// The norm of the averaged gradient before `max_grad_norm` clips it; NaN if not measured.
  double grad_norm = 0;
  /// What to multiply the learning rate by in this step: 1, except under a cut or a cap.
  double lr_scale = 1;
  /// The batch was already excluded.
  bool excluded = false;
  /// A loss scaler overflowed. The batch is dropped, and is no event.
  bool overflow = false;
  /// Nothing was decided: run the batch again and check it once more.
  bool retry = false;
  Stop stop = Stop::none;
  /// Set where the action is `rollback`.
  std::optional<Rollback> rollback;
  /// Why the loop stops, or why the guard acts as the events alone would not have it.
  std::string reason;
  /// Under `recover`, where a trouble in this batch came from.
  std::optional<Cause> cause = {};
  /// How many broken samples were left out of it, on all ranks together.
  std::int64_t dropped_samples = 0;
};

/// What `recover` has done in a run, and what that cost. A pass is one batch, forward and backward.
struct RecoverySummary {
  int returns = 0;
  std::int64_t dropped_samples = 0;
  /// The highest learning rate that is allowed now.
  std::optional<double> cap;
  /// Passes spent on experiments, and on batches that were trained again.
  double experiments = 0;
  double redone = 0;
  /// How many passes the two may come to by now.
  double budget = 0;
};

/// The action `raise`. It is thrown on every rank, after the batch went on record.
class TrainingSpikeException : public Error {
 public:
  explicit TrainingSpikeException(Verdict verdict);
  const Verdict& verdict() const { return *verdict_; }

 private:
  std::shared_ptr<const Verdict> verdict_;
};

std::string_view to_string(Action action);
std::string_view to_string(Cause cause);
std::string_view to_string(EventKind kind);
std::string_view to_string(Stop stop);

/// One sentence: what happened, where, what was done, and what to do next.
std::string describe(const Event& event);
std::string describe(const RecoverySummary& summary);

}  // namespace spikeguard
