#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// Any number of ranks in one thread, through the same sequence as the live guard.
/// It has no checkpoints and writes nothing. `replay` and the rank-count benchmark run on it.
class SimulatedJob {
 public:
  /// Throws InputError for a bad option.
  SimulatedJob(const GuardOptions& options, int ranks);
  SimulatedJob(SimulatedJob&& other) noexcept;
  SimulatedJob& operator=(SimulatedJob&& other) noexcept;
  ~SimulatedJob();

  /// One rank's value in this batch. A gradient norm is that of local gradients, and a non-finite
  /// one stands for non-finite gradients. A signal that nobody observes is not judged.
  void observe(int rank, std::size_t signal, double value, double weight = 1);
  /// Takes this all-rank value, from a log, in place of the one that the ranks' values give.
  void observe_mean(std::size_t signal, double mean);

  /// Judges the batch and moves to the next. A raise is only reported, in `Verdict::action`.
  Verdict check();
  /// Whether the last batch had a high value that keeps coming back, and is taken for data.
  bool recurred() const;
  /// As on rank 0.
  std::span<const Reading> readings() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
