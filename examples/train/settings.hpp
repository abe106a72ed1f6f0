#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags.hpp"

namespace example {

/// The command line of spikeguard-train; `--help` explains each.
struct Settings {
  std::string out;
  std::int64_t steps = 0;
  std::string data;
  std::int64_t seed = 0;
  std::vector<std::string> inject;

  std::int64_t width = 64;
  std::int64_t layers = 2;
  std::int64_t context = 32;
  std::int64_t batch_size = 24;
  int accumulation = 1;
  double lr = 3e-3;
  std::optional<double> clip;
  bool bf16 = false;
  int threads = 1;
  std::int64_t val_every = 50;
  std::int64_t val_steps = 8;

  spikeguard::GuardFlags guard;
  bool no_guard = false;
  bool watch = false;
  bool recover = false;
  std::string excluded;
  std::optional<int> lookback;
  std::optional<double> rollback_lr_scale;
  std::int64_t checkpoint_every = 50;
  int keep_checkpoints = 3;
  std::int64_t snapshot_every = 0;
  std::optional<std::uint64_t> snapshot_memory;
  double deadline = 1800;

  std::int64_t print_every = 10;
  bool no_tensorboard = false;
  bool log_ranks = false;
  std::int64_t monitor_every = 0;
  double warn_activation = 1000;
  bool detect_anomaly = false;
  bool no_diagnosis = false;
  bool save_evidence = false;
  std::optional<std::int64_t> reproduce;

  /// Set instead of the others by `--help` and `--version`.
  std::string help;
};

/// Throws InputError.
Settings parse_settings(int argc, const char* const* argv);

spikeguard::GuardOptions guard_options(const Settings& settings);

/// As JSON, the settings that must be the same on all ranks and that the trainer does not see.
std::string shared_settings(const Settings& settings);

}  // namespace example
