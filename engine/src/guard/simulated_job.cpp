#include "spikeguard/detail/simulation.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "guard/events.hpp"
#include "guard/policy.hpp"
#include "guard/scoreboard.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {

struct SimulatedJob::Impl {
  Impl(const GuardOptions& given, int ranks)
      : options(given),
        signals(signals_of(given)),
        policy(options),
        ballot(signals.size()),
        logged_means(signals.size()) {
    boards.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) boards.emplace_back(signals, rank, ranks, true);
  }

  // Stands in for the all-reduce and the gathering of testimonies.
  bool agree() {
    ballot.clear();
    testimonies.clear();
    for (std::size_t rank = 0; rank < boards.size(); ++rank) {
      boards[rank].vote(ballot);
      if (boards[rank].flags().empty()) continue;
      testimonies.push_back({.rank = static_cast<int>(rank), .flags = boards[rank].flags()});
    }
    for (Scoreboard& board : boards) {
      board.count(ballot);
      for (std::size_t signal = 0; signal < signals.size(); ++signal) {
        const auto& mean = logged_means[signal];
        // A logged NaN is that of a rank, where the ranks' values are there to say which.
        if (mean && (std::isfinite(*mean) || testimonies.empty())) board.set_mean(signal, mean);
      }
      board.hear(testimonies);
    }
    return !testimonies.empty() || std::ranges::any_of(boards[0].means(), [](const auto& mean) {
      return mean.judgement.event.has_value();
    });
  }

  GuardOptions options;
  std::vector<Signal> signals;
  Policy policy;
  Ballot ballot;
  std::vector<Scoreboard> boards;
  std::vector<std::optional<double>> logged_means;
  std::vector<Testimony> testimonies;
  Exclusions no_exclusions;
  std::int64_t batch = 0;
};

SimulatedJob::SimulatedJob(const GuardOptions& options, int ranks) {
  validate(options);
  if (ranks < 1) throw InputError("the rank count must be at least 1");
  impl_ = std::make_unique<Impl>(options, ranks);
}

SimulatedJob::SimulatedJob(SimulatedJob&&) noexcept = default;
SimulatedJob& SimulatedJob::operator=(SimulatedJob&&) noexcept = default;
SimulatedJob::~SimulatedJob() = default;

void SimulatedJob::observe(int rank, std::size_t signal, double value, double weight) {
  impl_->boards.at(rank).observe(signal, value, weight);
}

void SimulatedJob::observe_mean(std::size_t signal, double mean) {
  impl_->logged_means.at(signal) = mean;
}

Verdict SimulatedJob::check() {
  constexpr double unmeasured = std::numeric_limits<double>::quiet_NaN();
  Impl& job = *impl_;
  const bool eventful = job.agree();
  const BatchScores scores{job.signals, job.boards[0].means(), job.testimonies,
                           static_cast<int>(job.boards.size()), job.batch};
  Verdict verdict{.batch = job.batch++,
                  .applied = true,
                  .loss = scores.means[loss_signal].value.value_or(unmeasured),
                  .grad_norm = scores.means[grad_norm_signal].value.value_or(unmeasured)};
  if (eventful) {
    verdict.events = find_events(scores, job.no_exclusions);
    // Where the options ask for a rollback, show it as if there were a checkpoint.
    const std::vector<std::int64_t> restore_points(asks_for_rollback(job.options) ? 1 : 0);
    job.policy.decide(verdict, {job.no_exclusions, restore_points});
  }
  job.policy.settle(verdict);

  if (verdict.applied) {
    for (Scoreboard& board : job.boards) board.learn();
  } else {
    const SkipLine line{.rank_count = scores.ranks, .flags = flagged_values(scores)};
    for (Scoreboard& board : job.boards) board.learn(line);
  }
  for (Scoreboard& board : job.boards) board.forget();
  std::ranges::fill(job.logged_means, std::nullopt);
  return verdict;
}

std::span<const Reading> SimulatedJob::readings() const { return impl_->boards[0].readings(); }

}  // namespace spikeguard
