#include "experiment/trials.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "agree/exchange.hpp"
#include "spikeguard/detail/run_folder.hpp"

namespace spikeguard {
namespace {

using detail::Moment;
using detail::Part;

constexpr double cost_of_forward = 1.0 / 3;

// Whatever the work throws, the run gets its own weights back.
void with_weights(detail::Adapter& adapter, Trials::Slot slot, const std::function<void()>& work) {
  if (!slot) return work();
  adapter.swap_weights(*slot);
  try {
    work();
  } catch (...) {
    adapter.swap_weights(*slot);
    throw;
  }
  adapter.swap_weights(*slot);
}

}  // namespace

Plan whole_batch(detail::BatchRunner& batch) {
  Plan plan(batch.micro_batches());
  if (plan.empty()) throw InputError("a batch needs at least one micro-batch");
  for (std::size_t i = 0; i < plan.size(); ++i) plan[i].micro_batch = i;
  return plan;
}

Part part_of(std::size_t micro_batch, std::vector<std::int64_t> places) {
  if (places.size() == 1) places.push_back(places.front());
  return {.micro_batch = micro_batch, .places = std::move(places)};
}

Plan thinned_batch(detail::BatchRunner& batch, const RecoveryLine& line, int rank,
                   bool keeps_count) {
  Plan plan = whole_batch(batch);
  for (Part& part : plan) {
    std::optional<std::vector<std::int64_t>> kept;
    for (const DroppedSample& sample : line.samples) {
      if (sample.rank != rank || std::cmp_not_equal(sample.micro_batch, part.micro_batch)) continue;
      if (!kept) {
        kept.emplace(sample.of);
        std::iota(kept->begin(), kept->end(), 0);
      }
      std::erase(*kept, sample.place);
      part.factor = static_cast<double>(kept->size()) / static_cast<double>(sample.of);
    }
    if (part.factor > 0) part.factor /= line.kept;
    if (kept) part.places = part_of(0, std::move(*kept)).places;
  }
  const auto is_empty = [](const Part& part) { return part.factor == 0; };
  const std::size_t count = plan.size();
  std::erase_if(plan, is_empty);
  while (keeps_count && !plan.empty() && plan.size() < count) {
    plan.push_back({.micro_batch = plan[0].micro_batch, .places = plan[0].places, .factor = 0});
  }
  return plan;
}

double mean_of(std::span<const double> losses) {
  if (losses.empty()) return 0;
  return std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
}

double mean_of(const Plan& plan, std::span<const detail::Losses> losses) {
  double sum = 0;
  double weight = 0;
  for (std::size_t i = 0; i < plan.size(); ++i) {
    if (plan[i].factor == 0 || losses[i].empty()) continue;
    sum += plan[i].factor * mean_of(losses[i]);
    weight += plan[i].factor;
  }
  return weight > 0 ? sum / weight : 0;
}

void Trials::begin_again(const Plan& parts) {
  adapter_.restore_buffers();
  // Nothing is remembered before an adopted pass, and all trials begin with the present generators.
  if (is_adopted()) return;
  const bool is_known = !parts.empty() && parts.front().held == detail::Held::known;
  adapter_.restore_generators(is_known ? Moment::known_pass_begun : Moment::pass_begun);
}

void Trials::train(Plan plan, bool probed, const std::function<void()>& once_queued) {
  plan_ = std::move(plan);
  has_lost_the_pass_ = false;
  if (std::exchange(has_trained_, true)) {
    spent_ += 1;
    adapter_.clear_gradients();
    begin_again(plan_);
  } else {
    adapter_.remember_generators(Moment::pass_begun);
  }
  std::vector<detail::Observation> earlier = std::move(pass_.observations);
  run_.or_fail_together([&] {
    pass_.origin = batch_.train(plan_, probed);
    // A rank with nothing left to train on has more to say than its values.
    if (once_queued && !plan_.empty()) once_queued();
    pass_.observations = adapter_.take_observations();
    pass_.losses = batch_.trained_losses();
  });
  if (plan_.empty()) pass_.observations.push_back({.signal = "loss", .weight = 0});
  // A signal that the user gave beside the loss function is not given again.
  std::erase_if(earlier, [&](const detail::Observation& each) {
    return std::ranges::count(pass_.observations, each.signal, &detail::Observation::signal) > 0;
  });
  pass_.observations.insert(pass_.observations.end(), earlier.begin(), earlier.end());
}

void Trials::measure() {
  if (is_adopted() && pass_.losses.empty()) pass_.losses = evaluate(plan_).value();
}

double Trials::own_gradient_norm() {
  Gradients& gradients = adapter_.gradients();
  double norm = 0;
  for (const Placement placement : {Placement::local, Placement::replicated, Placement::sharded}) {
    if (!gradients.has(placement)) continue;
    const ScanResult scan = gradients.scan(placement);
    if (scan.non_finite > 0) return std::numeric_limits<double>::quiet_NaN();
    norm = std::hypot(norm, scan.norm);
  }
  return norm;
}

std::optional<std::vector<detail::Losses>> Trials::evaluate(const Plan& parts, Slot slot,
                                                            double share) {
  spent_ += cost_of_forward * share;
  adapter_.set_buffers_aside();
  adapter_.remember_generators(Moment::trial_begun);
  begin_again(parts);
  std::vector<detail::Losses> losses;
  run_.or_fail_together([&] {
    with_weights(adapter_, slot, [&] {
      for (const Part& part : parts) {
        if (auto own = batch_.evaluate(part)) losses.push_back(std::move(*own));
      }
    });
  });
  adapter_.drop_observations();
  adapter_.bring_buffers_back();
  adapter_.restore_generators(Moment::trial_begun);
  if (losses.size() < parts.size()) return std::nullopt;
  return losses;
}

std::optional<detail::Losses> Trials::evaluate(const Part& part, Slot slot, double share) {
  auto losses = evaluate(Plan{part}, slot, share);
  return losses ? std::optional(std::move(losses->front())) : std::nullopt;
}

double Trials::evaluate_plan(Slot slot) {
  const auto losses = evaluate(plan_, slot);
  return losses ? mean_of(plan_, *losses) : std::numeric_limits<double>::quiet_NaN();
}

bool Trials::has_finite_gradient(const Plan& parts, Slot slot, double share) {
  spent_ += share;
  has_lost_the_pass_ = true;
  adapter_.clear_gradients();
  begin_again(parts);
  run_.or_fail_together([&] {
    with_weights(adapter_, slot, [&] { batch_.train(parts, false); });
    adapter_.take_observations();
  });
  return !std::isnan(own_gradient_norm());
}

bool Trials::holds_the_samples_of(const RecoveryLine& line) {
  const auto is_there = [&](const DroppedSample& sample) {
    if (sample.rank != rank()) return true;
    if (std::cmp_greater_equal(sample.micro_batch, batch_.micro_batches())) return false;
    const std::vector<std::int64_t> indices = batch_.indices(sample.micro_batch);
    if (sample.index && !indices.empty()) {
      return std::ssize(indices) == sample.of && indices[sample.place] == sample.index;
    }
    // Where the user selects, the samples need not be what the adapter counts.
    return batch_.user_selects() || batch_.size(sample.micro_batch) == sample.of;
  };
  return ranks_where(!std::ranges::all_of(line.samples, is_there)).empty();
}

void Trials::log_probe(double now, double under_older_weights) {
  run_.log(std::string(probe_column), now);
  run_.log(std::string(older_probe_column), under_older_weights);
}

void Trials::keep_as_known() {
  batch_.keep(detail::Held::known, 0);
  adapter_.remember_generators(Moment::trial_begun);
  adapter_.restore_generators(Moment::pass_begun);
  adapter_.remember_generators(Moment::known_pass_begun);
  adapter_.restore_generators(Moment::trial_begun);
}

std::vector<std::vector<double>> Trials::share(std::span<const double> own) {
  run_.guard().meet();
  std::vector<std::vector<double>> all;
  for (const std::string& bytes :
       communicator_.all_gather({reinterpret_cast<const char*>(own.data()), own.size_bytes()})) {
    std::vector<double>& values = all.emplace_back(bytes.size() / sizeof(double));
    if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  }
  return all;
}

std::vector<int> Trials::ranks_where(bool holds) {
  const auto all = share(std::array{holds ? 1.0 : 0.0});
  std::vector<int> found;
  for (int rank = 0; rank < ranks(); ++rank) {
    if (all[rank][0] != 0) found.push_back(rank);
  }
  return found;
}

double Trials::mean_over_ranks(double own) {
  run_.guard().meet();
  std::array sum{own};
  communicator_.sum(sum);
  return sum[0] / ranks();
}

double Trials::largest_over_ranks(double own) {
  return std::ranges::max(share(std::array{own}))[0];
}

std::string Trials::host_of(int rank) {
  return communicator_.all_gather(rank == communicator_.rank() ? this_host() : "")[rank];
}

}  // namespace spikeguard
