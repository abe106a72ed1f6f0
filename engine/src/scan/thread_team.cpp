#include "scan/thread_team.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>
#include <vector>

namespace spikeguard::scanning {
namespace {

const pid_t process_at_load = getpid();

// What GCC turns `#pragma omp parallel` into. The runtimes of LLVM and Intel export it too.
using OpenMpParallel = void (*)(ThreadTeam::Work, void* context, unsigned threads, unsigned flags);

OpenMpParallel host_openmp() {
  static const auto found = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  // After a fork, GCC's runtime waits for ever for the parent's threads.
  return getpid() == process_at_load ? found : nullptr;
}

}  // namespace

class ThreadTeam::Pool {
 public:
  ~Pool() {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    work_offered_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  bool inherited() const { return owner_ != getpid(); }

  void run(std::size_t helpers, Work work, void* context) {
    grow(helpers);
    std::unique_lock lock(mutex_);
    work_ = work;
    context_ = context;
    places_ = helpers;
    lock.unlock();
    work_offered_.notify_all();
    work(context);
    lock.lock();
    places_ = 0;  // The job is all taken, so nobody waits for a worker that has yet to wake.
    all_returned_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void grow(std::size_t helpers) {
    try {
      while (workers_.size() < std::min(helpers, most_workers_)) {
        workers_.emplace_back([this] { serve(); });
      }
    } catch (const std::system_error&) {
      most_workers_ = workers_.size();  // The system allows no more, and fewer will do.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_offered_.wait(lock, [&] { return closing_ || places_ > 0; });
      if (closing_) return;
      --places_;
      ++busy_;
      lock.unlock();
      work_(context_);
      lock.lock();
      if (--busy_ == 0) all_returned_.notify_one();
    }
  }

  const pid_t owner_ = getpid();
  std::vector<std::thread> workers_;
  std::size_t most_workers_ = workers_.max_size();
  std::mutex mutex_;
  std::condition_variable work_offered_;
  std::condition_variable all_returned_;
  Work work_ = nullptr;
  void* context_ = nullptr;
  std::size_t places_ = 0;
  std::size_t busy_ = 0;
  bool closing_ = false;
};

ThreadTeam::ThreadTeam() = default;
ThreadTeam::~ThreadTeam() { drop_inherited_pool(); }

// A child of fork has none of the pool's threads, so it can neither use the pool nor destroy it.
void ThreadTeam::drop_inherited_pool() {
  if (pool_ && pool_->inherited()) std::ignore = pool_.release();
}

void ThreadTeam::run(int threads, Work work, void* context) {
  if (threads == 1) return work(context);
  if (const OpenMpParallel parallel = host_openmp()) {
    return parallel(work, context, static_cast<unsigned>(threads), 0);
  }
  drop_inherited_pool();
  if (!pool_) pool_ = std::make_unique<Pool>();
  pool_->run(static_cast<std::size_t>(threads) - 1, work, context);
}

}  // namespace spikeguard::scanning
