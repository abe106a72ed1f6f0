#pragma once

#include <cstddef>
#include <functional>

namespace spikeguard::analysis {

/// Runs `job(0)` to `job(count - 1)` on that many threads, or on all cores for 0. `progress` may be
/// empty, and is called on this thread only. The first exception stops the rest and is rethrown.
void run_in_parallel(std::size_t count, int threads, const std::function<void(std::size_t)>& job,
                     const std::function<void(std::size_t done, std::size_t total)>& progress);

}  // namespace spikeguard::analysis
