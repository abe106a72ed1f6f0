#include <algorithm>
#include <cmath>
#include <utility>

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
  History history() const override { return {exclusions, restore_points}; }
  std::optional<std::string> prepare_gradients(Verdict& /*verdict*/) override { return {}; }
  bool only_watches() const override { return true; }
  void record(std::span<const ExclusionLine> /*lines*/) override {}

  // Stands in for the all-reduce and the gathering of reports.
  void agree(bool is_announced) {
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
    if (!is_announced) return;
    if (reports.empty()) reports.emplace_back();
    reports.front().announces_change = true;
  }

  GuardOptions options;
  Sequence sequence;
  StepSums sums;
  std::vector<RankDetectors> ranks;
  std::vector<std::optional<double>> logged_means;
  std::vector<RankReport> reports;
  Exclusions exclusions;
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

Verdict SimulatedJob::check(const Circumstances& circumstances) {
  Impl& job = *impl_;
  job.agree(circumstances.is_announced);
  Verdict verdict = job.sequence.decide(
      job, job.position, job.reports, {.scaler_can_back_off = circumstances.is_overflow},
      {.is_probed = job.options.recover, .refusal = circumstances.refusal});
  verdict.grad_norm = job.ranks[0].means()[grad_norm_signal].value.value_or(not_measured);
  job.recurred = std::ranges::any_of(job.ranks, &RankDetectors::has_recurring_value);
  ++job.position.batch;
  for (RankDetectors& rank : job.ranks) rank.forget();
  std::ranges::fill(job.logged_means, std::nullopt);
  return verdict;
}

bool SimulatedJob::would_experiment(const Event& event) const {
  if (!impl_->options.recover) return false;
  const bool has_lasted = event.kind == EventKind::drift || event.kind == EventKind::level_shift;
  if (has_lasted) return event.signal == loss_name;
  return std::ranges::any_of(impl_->sequence.findings().troubles, [&](const Trouble& each) {
    return each.event.signal == event.signal && each.event.kind == event.kind &&
           is_worth_an_experiment(each);
  });
}

bool SimulatedJob::recurred() const { return impl_->recurred; }

std::span<const Reading> SimulatedJob::readings() const { return impl_->ranks[0].readings(); }

void SimulatedJob::follow(ExclusionLine line) { impl_->exclusions.add(std::move(line)); }

void SimulatedJob::set_restore_points(std::vector<std::int64_t> batches) {
  impl_->restore_points = std::move(batches);
}

void SimulatedJob::move_to(std::int64_t batch) {
  const std::int64_t from = std::exchange(impl_->position.batch, batch);
  if (batch <= from) return;
  for (const RollbackLine* line : impl_->exclusions.rollbacks()) {
    const std::int64_t last = line->rollback.excluded.last;
    if (last >= from && last < batch) impl_->sequence.pass_over(*line);
  }
}

std::string SimulatedJob::save() const {
  Json state = {{"batch", impl_->position.batch}};
  impl_->sequence.save(state);
  for (const RankDetectors& rank : impl_->ranks) state["ranks"].push_back(rank.save());
  return dump_json(state);
}

void SimulatedJob::load(std::string_view saved) {
  const Json state = Json::parse(saved);
  const Fields fields(state);
  impl_->position.batch = fields.integer("batch");
  impl_->sequence.load(fields, [&] {
    for (std::size_t rank = 0; rank < impl_->ranks.size(); ++rank) {
      impl_->ranks[rank].load(Fields(state.at("ranks").at(rank)), true);
    }
  });
}

}  // namespace spikeguard
