#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "decide/course.hpp"
#include "decide/progress.hpp"
#include "spikeguard/options.hpp"

// Which restore points are worth their room. `points` are batches, ascending, and end with the
// newest, which always stays.
namespace spikeguard {

/// The newest `keep`, the newest that is old enough for a rollback, the next in line for that, and
/// the newest that is known to be good. Where a drift is rolled back, a few that are older still.
std::vector<std::int64_t> worth_keeping(const std::vector<std::int64_t>& points, int keep,
                                        const GuardOptions& options, const Course& loss);

/// The place of the point to give up, so that the others lie ever wider apart with age. There must
/// be two. `every` is the usual distance between new ones.
std::size_t least_needed(std::span<const std::int64_t> points, std::int64_t every,
                         const GuardOptions& options, const Course& loss);

/// Under `recover`: the batch of the point to give up, which is one that is not trusted, or else
/// the oldest.
std::int64_t least_trusted(std::span<const std::int64_t> points, const Progress& progress);
/// Under `recover`: the newest at or before each end of the trusted stretch, for a run that has
/// been started again and has lost its snapshots.
std::vector<std::int64_t> for_returns(std::span<const std::int64_t> points,
                                      const Progress& progress);

}  // namespace spikeguard
