#pragma once

#include <memory>

#include "spikeguard/guard.hpp"

namespace spikeguard {

/// While it lives, SIGTERM or SIGUSR1 to this process asks the guard to stop, so that all ranks
/// end at one batch. It then puts the earlier handlers back. The guard must outlive it.
class StopOnSignal {
 public:
  explicit StopOnSignal(Guard& guard);
  StopOnSignal(const StopOnSignal&) = delete;
  StopOnSignal& operator=(const StopOnSignal&) = delete;
  ~StopOnSignal();

 private:
  struct Earlier;
  std::unique_ptr<Earlier> earlier_;
};

}  // namespace spikeguard
