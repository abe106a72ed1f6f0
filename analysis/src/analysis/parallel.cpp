#include "analysis/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace spikeguard::analysis {

void run_in_parallel(std::size_t count, int threads, const std::function<void(std::size_t)>& job,
                     const std::function<void(std::size_t, std::size_t)>& progress) {
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> done = 0;
  const auto work = [&](bool reports) {
    try {
      for (std::size_t index = next++; index < count; index = next++) {
        job(index);
        const std::size_t finished = ++done;
        if (reports && progress && finished < count) progress(finished, count);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  const std::size_t wanted =
      threads > 0 ? static_cast<std::size_t>(threads) : std::thread::hardware_concurrency();
  std::vector<std::future<void>> workers;
  for (std::size_t i = 1; i < std::min(wanted, count); ++i) {
    workers.push_back(std::async(std::launch::async, work, false));
  }
  work(true);
  for (std::future<void>& worker : workers) worker.get();
  if (progress) progress(count, count);
}

}  // namespace spikeguard::analysis
