#include "decide/return_plan.hpp"

#include <algorithm>
#include <cmath>

namespace spikeguard {
namespace {

constexpr double passes_to_begin_with = 256;
// Before this step, the run has shown nothing of what rate it bears.
constexpr std::int64_t first_steps = 16;

bool is_return(const RecoveryLine* line) { return line->kind == RecoveryLine::Kind::go_back; }

// Whoever starts again after the guard gave up has changed something.
std::vector<const RecoveryLine*> steering_so_far(const Exclusions& record) {
  std::vector<const RecoveryLine*> lines;
  for (const RecoveryLine* line : record.steering()) {
    lines.push_back(line);
    if (line->cause == Cause::recipe) lines.clear();
  }
  return lines;
}

// A rate that is still rising has done harm before the loss showed it, so the run goes back to
// where it was about as low as it will be.
std::int64_t before_the_rate_rose(const Progress& progress, std::int64_t newest, double cap) {
  std::int64_t batch = progress.trusted().front().batch;
  for (const Progress::Point& point : progress.trusted()) {
    if (point.batch <= newest && point.rate <= 2.02 * cap) batch = point.batch;
  }
  return batch;
}

}  // namespace

std::vector<const RecoveryLine*> returns_so_far(const Exclusions& record) {
  std::vector<const RecoveryLine*> lines = steering_so_far(record);
  std::erase_if(lines, [](const RecoveryLine* line) { return !is_return(line); });
  return lines;
}

std::int64_t batches_taken_back(const RecoveryLine& line) {
  if (!line.in_place) return line.event.batch - line.batch + 1;
  return static_cast<std::int64_t>(count_batches(line.in_place->trained)) + 1;
}

std::int64_t same_place_again(const RecoveryLine& line) {
  if (!line.in_place) return line.event.batch;
  return line.event.batch + std::min(batches_taken_back(line), max_batch / 2);
}

ReturnPlan plan_return(const Damage& damage, const Progress& progress, const Exclusions& record) {
  const Progress::Point& better = damage.better;
  const std::vector<const RecoveryLine*> earlier = steering_so_far(record);
  const RecoveryLine* last = earlier.empty() ? nullptr : earlier.back();
  const std::optional<double> cap = record.cap_at(damage.batch);
  ReturnPlan plan{.to_batch = better.batch, .cap = cap};
  // With no cap there is no lift, which otherwise shows that a trouble is over.
  const bool is_again =
      last != nullptr && is_return(last) && (cap || better.batch <= last->event.batch);
  if (is_again) plan.attempt = last->attempt + 1;

  const bool comes_out_of_the_blue = damage.is_sudden && better.step >= first_steps;
  if (comes_out_of_the_blue && !cap && !is_again && progress.is_well()) return plan;
  if (!(better.rate > 0)) return plan;
  if (damage.early_growth) {
    // The growth goes about with the rate, and should stay under a doubling.
    plan.cap = progress.rates().last() * 0.75 / (*damage.early_growth - 1);
  } else if (last != nullptr && !is_return(last) && cap) {
    plan.cap = *cap / 2;
  } else if (progress.has_rate_jumped() && better.step >= first_steps &&
             (!cap || *cap > better.rate)) {
    plan.cap = better.rate;
  } else {
    // A rising rate began to do harm somewhere between there and here.
    const double rise = std::clamp(progress.rates().last() / better.rate, 1.0, 16.0);
    const double harmful = better.rate * std::pow(rise, 0.25);
    const bool is_steady =
        better.was_held || (cap && better.step >= 2 * first_steps && better.rate >= 0.8 * *cap);
    plan.cap = std::min(cap.value_or(harmful), harmful) / (is_steady && plan.attempt <= 3 ? 2 : 4);
    if (!is_steady) plan.to_batch = before_the_rate_rose(progress, better.batch, *plan.cap);
  }
  // A point that has failed under a cap as well may hold the damage already.
  if (is_again && last->cap && last->batch == plan.to_batch) {
    for (const Progress::Point& point : progress.trusted()) {
      if (point.batch < last->batch) plan.to_batch = point.batch;
    }
  }
  return plan;
}

std::optional<Probation> probation_at(std::int64_t batch, const Progress& progress,
                                      const Exclusions& record) {
  const std::vector<const RecoveryLine*> lines = steering_so_far(record);
  if (lines.empty() || lines.back()->attempt < 2 || !lines.back()->cap) return std::nullopt;
  const RecoveryLine& last = *lines.back();
  const std::int64_t start = last.in_place ? last.event.batch + 1 : last.batch;
  const std::int64_t end = std::max(same_place_again(last) - first_steps, start + first_steps);
  if (progress.trusted().back().batch < end) return Probation{true, batch >= end};
  const bool is_lift_due = has_earned_a_lift(batch, progress, record);
  return Probation{is_lift_due, is_lift_due};
}

bool has_earned_a_lift(std::int64_t batch, const Progress& progress, const Exclusions& record) {
  // A schedule that has decayed proves nothing of the cap, and its low end is there for a purpose.
  const std::optional<double> cap = record.cap_at(batch);
  if (!cap || progress.rates().last() < *cap / 2) return false;
  const std::vector<const RecoveryLine*> lines = steering_so_far(record);
  if (lines.empty()) return false;
  std::int64_t wait = 128;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (!is_return(lines[i])) continue;
    const std::int64_t trouble = lines[i]->event.batch;
    const bool ends_a_lift = i > 0 && !is_return(lines[i - 1]);
    wait = std::max({std::min(ends_a_lift ? 2 * wait : wait, max_batch / 4),
                     2 * std::min(batches_taken_back(*lines[i]) - 1, max_batch / 8),
                     2 * std::min<std::int64_t>(trouble, 500)});
  }
  const RecoveryLine* last = lines.back();
  return batch - (is_return(last) ? same_place_again(*last) : last->batch) >= wait;
}

std::optional<double> lifted(double cap, const Progress& progress) {
  return 2 * cap < progress.rates().peak() ? std::optional(2 * cap) : std::nullopt;
}

std::optional<double> cap_before_last_return(const Exclusions& record) {
  const std::vector<const RecoveryLine*> lines = record.steering();
  return lines.size() < 2 ? std::nullopt : lines[lines.size() - 2]->cap;
}

bool has_moving_data(const Exclusions& record) {
  const std::vector<const RecoveryLine*> found = record.recoveries(RecoveryLine::Kind::finding);
  return std::ranges::adjacent_find(found, [](const RecoveryLine* one, const RecoveryLine* next) {
           return one->cause == Cause::data && next->cause == Cause::data &&
                  next->batch == one->batch + 1;
         }) != found.end();
}

RecoverySummary sum_up_recovery(const Exclusions& record, const RecoveryOptions& options,
                                std::int64_t batch, double experiments) {
  RecoverySummary summary{.cap = record.cap_at(batch), .experiments = experiments};
  std::int64_t furthest = batch;
  for (const RecoveryLine* line : returns_so_far(record)) {
    ++summary.returns;
    summary.redone += static_cast<double>(batches_taken_back(*line));
    furthest = std::max(furthest, line->event.batch);
  }
  summary.budget = passes_to_begin_with + (options.budget * static_cast<double>(furthest));
  return summary;
}

}  // namespace spikeguard
