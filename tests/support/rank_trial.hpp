#pragma once

// A job of any size, through the guard's own scoring and policy.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "spikeguard/detail/simulation.hpp"

namespace spikeguard::testing {

/// Draws one rank's loss at a step.
using DrawLoss = std::function<double(std::size_t step, std::mt19937_64& random)>;

/// Multiplies the loss of one random rank, or of all, in every 100th batch from the 300th.
struct RankFault {
  double factor = 1;
  bool shared = false;
};

struct RankTrial {
  int faults = 0;
  /// Faults whose batch was skipped; one rank's fault only if the event names that rank alone.
  int caught = 0;
  /// Other batches with an event.
  int false_alarms = 0;
  int raises = 0;
};

inline RankTrial run_rank_trial(std::size_t steps, const DrawLoss& draw, int ranks,
                                RankFault fault = {}, unsigned seed = 0) {
  // This measures the detectors. The default would take a fault that keeps coming for data.
  SimulatedJob job({.loss = {.on_spike = Action::skip}}, ranks);
  std::mt19937_64 random(seed);
  RankTrial trial;
  for (std::size_t step = 0; step < steps; ++step) {
    const bool faulty = fault.factor != 1 && step >= 300 && step % 100 == 0;
    const auto victim = static_cast<int>(random() % static_cast<std::uint64_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank) {
      const bool hit = faulty && (fault.shared || rank == victim);
      job.observe(rank, loss_signal, draw(step, random) * (hit ? fault.factor : 1));
    }
    const Verdict verdict = job.check();
    if (verdict.action == Action::raise) ++trial.raises;
    if (faulty) ++trial.faults;
    if (verdict.events.empty()) continue;
    if (!faulty) {
      ++trial.false_alarms;
    } else if (!verdict.applied &&
               (fault.shared || verdict.events[0].ranks == std::vector{victim})) {
      ++trial.caught;
    }
  }
  return trial;
}

}  // namespace spikeguard::testing
