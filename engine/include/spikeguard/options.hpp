#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "spikeguard/detector.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// How one signal is judged, and what follows. docs/options.md lists the allowed actions.
struct SignalOptions {
  DetectorOptions detector;
  /// For every spike or non-finite value. Unset: `clip` for the gradient norm, else `skip`, but
  /// a spike that is slight or keeps coming back is trained on; see docs/policy.md.
  std::optional<Action> on_spike;
  Action on_drift = Action::observe;
  /// Unset: one `rollback` for a large shift of the loss where there are checkpoints, else
  /// `observe`; and a loss that settles far above the untrained one ends the run.
  std::optional<Action> on_level_shift;
};

/// How many skips the guard accepts before it raises.
struct SkipBudget {
  int in_a_row = 20;
  /// At most this share of the last `window` batches.
  double share = 0.25;
  int window = 200;
};

struct RollbackOptions {
  /// How many trained batches before the trouble are excluded with it.
  int lookback = 8;
  /// Tries at one trouble, each from an older checkpoint, before the guard raises.
  int max_attempts = 3;
  /// Trouble within this many batches after a rollback has been made up for is the same trouble.
  int probation = 20;
  /// The learning rate is multiplied by `lr_scale` for `lr_batches` batches after a rollback.
  double lr_scale = 1;
  int lr_batches = 100;
};

/// How far the option `recover` goes.
struct RecoveryOptions {
  /// Passes that experiments and returns may take for each batch of the run, on top of 256.
  double budget = 3;
  /// Returns in a row, with no cap lifted between them, before the guard blames the recipe.
  int max_attempts = 6;
  /// One of `signals`, by which the model's state is judged where the loss says little.
  std::string signal;
};

/// What fixes the order of the data. Files written under another order are refused.
struct DataOrder {
  std::optional<std::int64_t> seed;
  std::optional<std::int64_t> global_batch_size;
  std::optional<std::int64_t> data_size;
};

/// All ranks must be given the same options, apart from the paths, `log` and `on_event`.
struct GuardOptions {
  /// The run's folder, on rank 0's host. It holds excluded_batches.jsonl. Empty: nothing is stored.
  std::filesystem::path directory;
  /// Another run's excluded-batches file, whose lines this run takes over. It is only read.
  std::filesystem::path excluded;
  DataOrder data_order;

  SignalOptions loss;
  SignalOptions grad_norm;
  /// Further signals, by the name under which they are observed.
  std::map<std::string, SignalOptions> signals;
  /// `skip`, `zero`, `raise` or `rollback`.
  Action on_non_finite_gradient = Action::skip;
  /// Clips the averaged gradient of every step to this norm.
  std::optional<double> max_grad_norm;

  /// How many earlier batches a `raise` also excludes.
  int lookback = 0;
  SkipBudget budget;
  RollbackOptions rollback;

  /// Off, nothing is judged. Ranks still average, clip, leave out exclusions and stop together.
  bool enabled = true;
  /// Gets each report, on rank 0 only. Unset: standard error.
  std::function<void(std::string_view)> log;
  /// Judges and reports what it would do, and trains as if `enabled` were off.
  bool watch = false;
  /// Finds the cause of a trouble by experiment, and mends that. It needs TorchGuard or `train`.
  bool recover = false;
  RecoveryOptions recovery = {};
  /// Gets each event on rank 0, once what was done about it is on record. All ranks wait for it.
  /// What it throws is reported, and the run goes on.
  std::function<void(const Event&)> on_event = {};

  /// Lightning's rule on the loss: it raises, and excludes the batch and the one before.
  static GuardOptions lightning();

  /// Sets the action for a loss spike and for a non-finite gradient, each where it is allowed.
  /// Throws InputError for `clip`, which neither allows.
  void set_on_spike(Action action);

  /// Overrides these options with those that an options file names, such as `spikeguard tune`
  /// writes. Throws InputError, naming the field, and changes nothing if it cannot be used.
  void load(const std::filesystem::path& file);
};

}  // namespace spikeguard
