#pragma once

#include <unistd.h>

#include <exception>
#include <optional>
#include <string>

#include "spikeguard/detail/run_folder.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// Keeps spikeguard_status.json on rank 0. It is written at the first verdict and when this is
/// destroyed, so that a loop of many short epochs pays nothing. No call is collective, and a write
/// that fails is only told.
class StatusFile {
 public:
  StatusFile(Guard& guard, Communicator& communicator, bool has_restore_points);
  StatusFile(const StatusFile&) = delete;
  StatusFile& operator=(const StatusFile&) = delete;
  ~StatusFile();

  /// The run goes on, whatever ending was noted before.
  void note_verdict();
  /// This is how the run ends, unless a verdict follows. An error is not replaced by what the
  /// program does to clear up after it.
  void note_ending(RunStatus::Ending ending, std::string message = {});
  /// The program is done with the run, after this error if there is one. Writes at once.
  void note_exit(std::optional<std::string> error);

 private:
  void write();

  Guard& guard_;
  Communicator& communicator_;
  RunStatus status_;
  // What the file says; empty before the first write.
  std::optional<RunStatus::Ending> written_;
  // A forked child that ends is not the run.
  pid_t process_ = ::getpid();
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace spikeguard
