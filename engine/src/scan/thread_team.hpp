#pragma once

#include <memory>

namespace spikeguard::scanning {

/// Runs one function on several threads at once.
///
/// Where the process has an OpenMP runtime, as it does with torch, the threads are that runtime's.
/// Its workers spin for a while after each operator, so threads of our own would have to fight
/// them for the cores. Without one, and after a fork, the team starts its own.
class ThreadTeam {
 public:
  using Work = void (*)(void* context);

  ThreadTeam();
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  /// Calls `work` on this thread and on up to `threads - 1` others, and returns when all calls
  /// have. Any one call must be able to do the whole job, and none may throw.
  void run(int threads, Work work, void* context);

 private:
  class Pool;
  void drop_inherited_pool();

  std::unique_ptr<Pool> pool_;
};

}  // namespace spikeguard::scanning
