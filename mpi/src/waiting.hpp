#pragma once

// How a rank waits for MPI, and how it ends the job when others do not come.

#include <chrono>
#include <map>
#include <string>
#include <vector>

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

/// The point-to-point messages on a channel.
enum Tag { payload_tag, farewell_tag, roll_call_tag, answer_tag };

/// Finds out which ranks are waiting in a collective, just before the job is aborted. Any waiting
/// rank may call the roll. The others answer from their own waits, and only the lowest caller
/// reports, so that the message appears once.
class RollCall {
 public:
  /// What each rank that answered is waiting in.
  using Answers = std::map<int, std::string>;

  /// `activity` is the name of the collective that this rank is waiting in.
  RollCall(MPI_Comm communicator, int rank, int size, const char* activity)
      : communicator_(communicator), rank_(rank), size_(size), activity_(activity) {}

  /// Returns at once unless another rank is calling the roll. If one is, the job ends here.
  void answer_if_called();
  /// Returns only on the rank that has to report and abort.
  Answers call();

 private:
  /// Returns the lowest caller that it answered, or the number of ranks if there was none.
  int answer_calls();
  bool receive(Tag tag, int& sender, std::string& text);
  void send(Tag tag, int receiver);
  [[noreturn]] void await_abort();

  MPI_Comm communicator_;
  int rank_;
  int size_;
  const char* activity_;
};

/// "rank 1 on node-a; ranks 4-7 on node-b".
std::string name_with_hosts(const std::vector<int>& ranks, const std::vector<std::string>& hosts);

/// Who kept the others waiting, as far as the answers show.
std::string name_absent(const RollCall::Answers& answers, const std::vector<std::string>& hosts);

}  // namespace spikeguard::mpi
