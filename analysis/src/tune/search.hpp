#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "analysis/tune.hpp"

// The parts of `tune`: trial.cpp tries the settings, and choice.cpp chooses among them.

namespace spikeguard::analysis {

/// How long a run is given to settle after a fault.
inline constexpr int recovery_rows = 20;

/// The parts of some logs that are not healthy, so that a flag there is no false alarm.
class KnownFaults {
 public:
  /// Every non-finite value is one from the start. The logs must outlive this.
  explicit KnownFaults(std::span<const Series> logs);

  /// Adds a fault for each log that it applies to. False if none has such a step.
  bool add(const BadSteps& bad);

  /// Each has its `log` set.
  const std::vector<BadSteps>& faults() const { return faults_; }
  const std::vector<std::size_t>& rows_of(std::size_t fault) const { return rows_[fault]; }
  /// False in a fault, and while the run recovers from one.
  bool is_healthy(std::size_t log, std::size_t row) const { return healthy_[log][row]; }

 private:
  std::vector<std::size_t> rows_with(std::size_t log, BatchRange steps) const;

  std::span<const Series> logs_;
  std::vector<BadSteps> faults_;
  std::vector<std::vector<std::size_t>> rows_;
  std::vector<std::vector<bool>> healthy_;
};

/// The end of each log is not fitted on.
inline constexpr double held_out_share = 0.3;

/// One signal of some logs, split into fitted and held-out steps, on which settings are tried.
class Trial {
 public:
  /// The logs and the faults must outlive this.
  Trial(std::span<const Series> logs, const KnownFaults& faults, std::string signal, int ranks);

  const std::string& signal() const { return signal_; }
  std::size_t fitted_steps() const { return fitted_steps_; }
  std::size_t held_out_steps() const { return held_out_steps_; }
  /// The most ranks that one column of the logs has to stand for.
  double ranks_per_column() const;

  /// Runs the engine's detectors over the logs. Many threads may call it at once.
  Setting run(const DetectorOptions& options) const;

 private:
  struct Part {
    std::size_t log = 0;
    const Column* mean = nullptr;
    // What the ranks' own detectors are run on; nothing for one rank.
    std::vector<const Column*> own;
    // The healthy rows that have a value. The first `fitted` of them are fitted on.
    std::vector<std::size_t> healthy;
    std::size_t fitted = 0;
    // A few of them, evenly spaced, at which the distance to the limit is taken.
    std::vector<std::size_t> sampled;
    double median_size = 0;
  };

  // How many alarms each row stands for; `margins` gets the distance to the limit at sampled rows.
  std::vector<double> alarms_in(const Part& part, const DetectorOptions& options,
                                std::vector<double>& margins) const;

  std::span<const Series> logs_;
  const KnownFaults* faults_;
  std::string signal_;
  int ranks_;
  std::vector<Part> parts_;
  std::size_t fitted_steps_ = 0;
  std::size_t held_out_steps_ = 0;
};

/// How many false alarms the signal's budget allows in that many steps.
double allowed_alarms(const SignalTuning& signal, std::size_t steps);

/// Sets `chosen` and `evidence` from the settings. Within the budget, it first catches as many of
/// the `wanted` faults as it can.
void choose(SignalTuning& signal, const std::vector<bool>& wanted);

/// The setting that the same rule would choose if there were only this window.
std::size_t best_with_window(const SignalTuning& signal, int window);

/// Whether the chosen setting of any signal flags `tuning.bad[fault]`.
bool is_caught(const Tuning& tuning, std::size_t fault);

/// "step 60", or "steps 60-63 of a.log" where there are several logs.
std::string name_steps(const BadSteps& bad, std::span<const Series> logs);

/// Adds to `tuning.warnings` where its choices are weak. `trials` has one for each of its signals,
/// and `before` the replay of each log under the options that were given.
void warn_of_weak_choices(Tuning& tuning, std::span<const Series> logs, const KnownFaults& faults,
                          std::span<const Trial> trials, std::span<const Replay> before);

}  // namespace spikeguard::analysis
