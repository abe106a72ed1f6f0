#pragma once

#include <chrono>
#include <string>

#include <mpi.h>

namespace spikeguard::mpi {

using Seconds = std::chrono::duration<double>;

[[noreturn]] void throw_failure(int code, const char* call);

/// Throws Error, naming the call, unless it succeeded.
inline void check(int code, const char* call) {
  if (code != MPI_SUCCESS) throw_failure(code, call);
}

/// Moves the request on without blocking. True once it has finished.
inline bool finished(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

/// Prints the reason, unless it is empty, and ends every rank with exit code 1.
[[noreturn]] void abort_job(const std::string& reason);

/// Writes out what the program has printed, before the launcher can kill it.
void flush_output();

/// Paces a loop that polls: it yields the core at first, and sleeps once the wait is a long one.
class Pacer {
 public:
  explicit Pacer(Seconds stay_awake = {}) : stay_awake_(stay_awake) {}

  Seconds waited() const { return std::chrono::steady_clock::now() - start_; }
  void pause() const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Seconds stay_awake_;
};

}  // namespace spikeguard::mpi
