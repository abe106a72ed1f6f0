#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "engine/support/toy_run.hpp"
#include "record/exclusion_file.hpp"
#include "spikeguard/detail/simulation.hpp"

namespace spikeguard::test {

inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

using Batches = std::vector<std::int64_t>;
using LossAt = std::function<double(std::int64_t batch, int rank)>;

inline Batches batches_from(std::int64_t first, std::int64_t last) {
  Batches all(last - first + 1);
  std::iota(all.begin(), all.end(), first);
  return all;
}

/// What the guard would do with these losses, up to its first raise.
struct Outcome {
  Outcome(std::int64_t batches, const LossAt& loss, int ranks = 1,
          const GuardOptions& options = {}) {
    SimulatedJob job(options, ranks);
    for (std::int64_t batch = 0; batch < batches && !raised; ++batch) {
      for (int rank = 0; rank < ranks; ++rank) job.observe(rank, loss_signal, loss(batch, rank));
      const Verdict verdict = job.check();
      events.insert(events.end(), verdict.events.begin(), verdict.events.end());
      if (!verdict.applied) refused.push_back(batch);
      if (verdict.action == Action::raise) raised = verdict;
    }
  }

  std::vector<Event> events;
  Batches refused;
  std::optional<Verdict> raised;
};

/// Between 0 and 1, and fixed by its arguments.
inline double chance(std::int64_t batch, int rank = 0) {
  return (10 * jitter(batch + 7777, rank)) + 0.5;
}

struct Told {
  explicit Told(const GuardOptions& options = {}) : guard(alone, quietly(options, &reports)) {}

  Verdict check(double loss, double norm = 1) {
    PlainGradients gradients(alone, {{norm}});
    return check_loss(guard, loss, &gradients);
  }
  std::ptrdiff_t lines() const { return std::ranges::count(reports, '\n'); }
  bool says(const std::string& words) const { return reports.find(words) != std::string::npos; }

  SingleProcess alone;
  std::string reports;
  Guard guard;
};

inline Exclusions exclusions_of(const ToyRun& run) {
  return read_exclusions(exclusion_path(run.options.directory)).exclusions;
}

}  // namespace spikeguard::test
