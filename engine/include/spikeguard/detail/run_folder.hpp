#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/verdict.hpp"

// What a run leaves in its folder so that its story can be told. No restart needs any of it.
namespace spikeguard {

inline constexpr std::string_view status_file_name = "spikeguard_status.json";

/// How the run's last start was set up, and how it ended; see docs/formats/run-folder.md.
struct RunStatus {
  /// `left`: the program let go of the guard without coming to the end of a loop.
  enum class Ending { none, finished, stopped, raised, failed, left };

  bool enabled = true;
  bool watch = false;
  bool recover = false;
  bool has_restore_points = false;
  int ranks = 1;

  Ending ending = Ending::none;
  /// The updates that were applied by then.
  std::int64_t steps = 0;
  /// The error, where there was one.
  std::string message;
};

std::string_view to_string(RunStatus::Ending ending);

/// Empty if the folder has no such file. Throws InputError.
std::optional<RunStatus> read_run_status(const std::filesystem::path& folder);

/// What the lock of a run's folder shows. `abandoned`: its process died without giving it back.
enum class LockState { free, held, abandoned, unknown };
LockState lock_state_of(const std::filesystem::path& folder);

/// The rows of metrics.csv that the record's `number`-th rollback or return, from 1, has cut off.
std::filesystem::path abandoned_rows_file(int number);

/// Columns of metrics.csv. The schedule's rate is there only where it differs from `lr`.
inline constexpr std::string_view rate_column = "lr";
inline constexpr std::string_view scheduled_rate_column = "lr_scheduled";
/// An experiment's loss on the same data, under the present weights and under older ones.
inline constexpr std::string_view probe_column = "probe_loss";
inline constexpr std::string_view older_probe_column = "probe_older_loss";

/// The column `events` of metrics.csv, read back.
struct ShortEvents {
  /// Each has only its signal, kind, action and `transient`.
  std::vector<Event> events;
  bool is_overflow = false;
  bool is_announced = false;
};
/// Passes over the words that it does not know.
ShortEvents parse_short_events(std::string_view text);

}  // namespace spikeguard
