#include <algorithm>
#include <cmath>

#include "decide/sequence.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/simulation.hpp"

namespace spikeguard {

struct SimulatedJob::Impl final : Job {
  Impl(GuardOptions given, int rank_count)
      : options(std::move(given)),
        sequence(options, rank_count),
        sums(sequence.signals().size()),
        logged_means(sequence.signals().size()),
        // Where the options ask for a rollback, show it as if there were a checkpoint.
        restore_points(detail::asks_for_rollback(options) ? 1 : 0) {
    ranks.reserve(rank_count);
    for (int rank = 0; rank < rank_count; ++rank) {
      ranks.emplace_back(sequence.signals(), sequence.experience(), rank, rank_count, true);
    }
  }

  std::span<RankDetectors> detectors() override { return ranks; }
  History history() const override { return {no_exclusions, restore_points}; }
  std::optional<std::string> prepare_gradients(Verdict& /*verdict*/) override { return {}; }
  bool only_watches() const override { return true; }
  void record(std::span<const ExclusionLine> /*lines*/) override {}

  // Stands in for the all-reduce and the gathering of reports.
  void agree() {
    sums.clear();
    reports.clear();
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank].judge_values(sums);
      if (ranks[rank].flags().empty()) continue;
      reports.push_back({.rank = static_cast<int>(rank), .flags = ranks[rank].flags()});
    }
    for (RankDetectors& rank : ranks) {
      rank.judge_means(sums);
      for (std::size_t signal = 0; signal < logged_means.size(); ++signal) {
        const auto& mean = logged_means[signal];
        // A logged NaN is that of a rank, where the ranks' values are there to say which.
        if (mean && (std::isfinite(*mean) || reports.empty())) rank.set_mean(signal, mean);
      }
      rank.read_reports(reports);
    }
  }

  GuardOptions options;
  Sequence sequence;
  StepSums sums;
  std::vector<RankDetectors> ranks;
  std::vector<std::optional<double>> logged_means;
  std::vector<RankReport> reports;
  Exclusions no_exclusions;
  std::vector<std::int64_t> restore_points;
  Position position;
  bool recurred = false;
};

SimulatedJob::SimulatedJob(const GuardOptions& options, int ranks) {
  validate(options);
  if (ranks < 1) throw InputError("the rank count must be at least 1");
  impl_ = std::make_unique<Impl>(options, ranks);
  impl_->options.enabled = true;
}

SimulatedJob::SimulatedJob(SimulatedJob&&) noexcept = default;
SimulatedJob& SimulatedJob::operator=(SimulatedJob&&) noexcept = default;
SimulatedJob::~SimulatedJob() = default;

void SimulatedJob::observe(int rank, std::size_t signal, double value, double weight) {
  impl_->ranks.at(rank).observe(signal, value, weight);
}

void SimulatedJob::observe_mean(std::size_t signal, double mean) {
  impl_->logged_means.at(signal) = mean;
}

Verdict SimulatedJob::check() {
  Impl& job = *impl_;
  job.agree();
  Verdict verdict = job.sequence.decide(job, job.position, job.reports);
  verdict.grad_norm = job.ranks[0].means()[grad_norm_signal].value.value_or(not_measured);
  job.recurred = std::ranges::any_of(job.ranks, &RankDetectors::has_recurring_value);
  ++job.position.batch;
  for (RankDetectors& rank : job.ranks) rank.forget();
  std::ranges::fill(job.logged_means, std::nullopt);
  return verdict;
}

bool SimulatedJob::recurred() const { return impl_->recurred; }

std::span<const Reading> SimulatedJob::readings() const { return impl_->ranks[0].readings(); }

}  // namespace spikeguard
