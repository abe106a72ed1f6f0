#include "calls.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "spikeguard/errors.hpp"

namespace spikeguard::mpi {

void throw_failure(int code, const char* call) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  const bool known = MPI_Error_string(code, text.data(), &length) == MPI_SUCCESS;
  std::string cause = known ? std::string(text.data(), length) : "code " + std::to_string(code);
  int kind = MPI_ERR_UNKNOWN;
  if (MPI_Error_class(code, &kind) == MPI_SUCCESS && kind == MPI_ERR_TRUNCATE) {
    cause += ". The ranks are not making the same calls in the same order";
  }
  throw Error(std::string(call) + " failed: " + cause);
}

void flush_output() {
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
}

void abort_job(const std::string& reason) {
  if (!reason.empty()) std::fprintf(stderr, "spikeguard: %s. Aborting the job.\n", reason.c_str());
  flush_output();
  // The launcher drops what it has not forwarded by the time of the abort.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);
}

void Pacer::pause() const {
  const Seconds so_far = waited();
  if (so_far < stay_awake_) {
    std::this_thread::yield();
    return;
  }
  // Sleeping for a small share of the wait so far keeps the time overslept a small share too.
  constexpr Seconds longest_sleep = std::chrono::milliseconds(1);
  std::this_thread::sleep_for(std::min(so_far / 64, longest_sleep));
}

}  // namespace spikeguard::mpi
