#include "replay/record_follower.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

constexpr double not_on_record = std::numeric_limits<double>::quiet_NaN();

bool judges_alike(GuardOptions own, const GuardOptions& given) {
  for (const auto& [name, signal] : given.signals) own.signals.try_emplace(name);
  return own.recover == given.recover && options_to_json(own) == options_to_json(given);
}

bool are_alike(const Event& a, const Event& b) {
  return a.signal == b.signal && a.kind == b.kind && a.transient == b.transient;
}

LoggedEvent* find_like(std::vector<LoggedEvent>& events, const Event& wanted) {
  const auto found = std::ranges::find_if(
      events, [&](const LoggedEvent& each) { return are_alike(each.event, wanted); });
  return found == events.end() ? nullptr : &*found;
}

LoggedEvent dropping_of(const RecoveryLine& line) {
  const DroppedSample& first = line.samples.front();
  Event event{.kind = std::isfinite(first.loss) ? EventKind::spike : EventKind::non_finite,
              .signal = std::string(loss_name),
              .action = Action::skip,
              .batch = line.batch,
              .since_batch = line.batch,
              .value = first.loss,
              .expected = not_on_record,
              .limit = not_on_record,
              .cause = Cause::samples,
              .dropped_samples = std::ssize(line.samples)};
  for (const DroppedSample& sample : line.samples) event.ranks.push_back(sample.rank);
  std::ranges::sort(event.ranks);
  event.ranks.erase(std::unique(event.ranks.begin(), event.ranks.end()), event.ranks.end());
  return {.event = std::move(event),
          .is_recorded = true,
          .remark = "The batch was trained on without " + name_samples(line, 4) + "."};
}

}  // namespace

RecordFollower::RecordFollower(const Series& series, const GuardOptions& options)
    : series_(series),
      repeats_the_run_(run().acted() && run().options && judges_alike(*run().options, options)),
      lacks_ranks_(repeats_the_run_ && run().status && run().status->ranks > series.ranks()),
      recovers_(options.recover) {}

const Return* RecordFollower::return_at(std::size_t row) const {
  const std::vector<Return>& returns = run().returns;
  const bool is_here = returns_taken_ < returns.size() && returns[returns_taken_].row == row;
  return is_here ? &returns[returns_taken_] : nullptr;
}

const Return* RecordFollower::take_return(std::size_t row) {
  const Return* back = return_at(row);
  if (back == nullptr) return nullptr;
  ++returns_taken_;
  // A rollback leaves the skips before its range in force, and the run passes over them again.
  const BatchRange range = range_of(run().exclusions().lines()[back->line]);
  lines_by_batch_.erase(lines_by_batch_.lower_bound(range.first), lines_by_batch_.end());
  return back;
}

std::vector<const ExclusionLine*> RecordFollower::lines_at(std::size_t row) const {
  std::vector<const ExclusionLine*> found;
  for (auto [at, end] = lines_by_batch_.equal_range(series_.steps[row]); at != end; ++at) {
    found.push_back(&run().exclusions().lines()[at->second]);
  }
  return found;
}

Circumstances RecordFollower::prepare(SimulatedJob& job, std::size_t row) {
  const Exclusions& record = run().exclusions();
  const std::vector<Return>& coming = run().all_returns;
  const std::size_t end =
      returns_taken_ < coming.size() ? coming[returns_taken_].line : record.lines().size();
  if (told_ == 0 && repeats_the_run_) {
    // Only the restore points that the run went back to have made a difference.
    std::vector<std::int64_t> points;
    points.reserve(coming.size());
    for (const Return& back : coming) points.push_back(back.to_batch);
    std::ranges::sort(points);
    if (!points.empty()) job.set_restore_points(std::move(points));
  } else if (told_ == 0 && run().status && run().status->has_restore_points) {
    job.set_restore_points({0});
  }
  for (; told_ < end; ++told_) job.follow(record.lines()[told_]);
  for (; indexed_ < end; ++indexed_) {
    const ExclusionLine& line = record.lines()[indexed_];
    if (!record.is_taken_back(indexed_) && !run().is_of_another_run[indexed_]) {
      lines_by_batch_.emplace(range_of(line).first, indexed_);
    }
  }
  job.move_to(series_.steps[row]);

  Circumstances circumstances;
  if (const auto note = run().notes.find(row); note != run().notes.end()) {
    circumstances = {note->second.is_overflow, note->second.is_announced};
  }
  if (!repeats_the_run_) return circumstances;
  for (const ExclusionLine* line : lines_at(row)) {
    const auto* skip = std::get_if<SkipLine>(line);
    if (skip == nullptr || skip->event.action != Action::skip || skip->event.signal.empty())
      continue;
    if (recovers_ || skip->rank_count > series_.ranks()) circumstances.refusal = skip->event;
  }
  return circumstances;
}

void RecordFollower::complete(std::size_t row, std::vector<LoggedEvent>& events) const {
  for (LoggedEvent& logged : events) logged.is_undecided = logged.is_undecided && !repeats_the_run_;
  for (const ExclusionLine* line : lines_at(row)) {
    if (const auto* skip = std::get_if<SkipLine>(line)) {
      // Without the ranks' own values, a replay misses what only one of them flagged.
      const bool is_hidden = skip->rank_count > series_.ranks() && !skip->event.signal.empty();
      if (!repeats_the_run_ || !is_hidden) continue;
      LoggedEvent* like = find_like(events, skip->event);
      *(like != nullptr ? like : &events.emplace_back()) = {.event = skip->event,
                                                            .is_recorded = true};
    }
    const auto* found = std::get_if<RecoveryLine>(line);
    if (found == nullptr) continue;
    if (found->kind == RecoveryLine::Kind::samples) events.push_back(dropping_of(*found));
    if (found->kind == RecoveryLine::Kind::finding) add_finding(*found, events);
  }
  add_noted(row, events);
  if (const Return* back = return_at(row)) add_return(*back, events);
}

void RecordFollower::add_finding(const RecoveryLine& line, std::vector<LoggedEvent>& events) const {
  if (!line.cause) return;
  if ((line.event.transient || lacks_ranks_) && find_like(events, line.event) == nullptr) {
    events.push_back({.event = line.event, .is_recorded = true});
    events.back().event.action = Action::observe;
  }
  for (LoggedEvent& logged : events) {
    if (!logged.event.cause) logged.event.cause = line.cause;
    logged.is_undecided = false;
  }
  if (LoggedEvent* like = find_like(events, line.event)) {
    like->remark = fmt::format("An experiment found the cause: {}.", to_string(*line.cause));
  }
}

// A first attempt and the weights leave no value in the log, and the mean of all ranks cannot show
// what the guard made of their own values.
void RecordFollower::add_noted(std::size_t row, std::vector<LoggedEvent>& events) const {
  const auto note = run().notes.find(row);
  const std::vector<Event> noted =
      note == run().notes.end() ? std::vector<Event>() : note->second.events;
  std::erase_if(events, [&](const LoggedEvent& logged) {
    const auto is_like = [&](const Event& each) { return are_alike(each, logged.event); };
    return lacks_ranks_ && !logged.is_recorded && std::ranges::none_of(noted, is_like);
  });
  for (Event event : noted) {
    const bool is_of_weights = event.signal == weights_name;
    if (is_of_weights) events.clear();
    if (!event.transient && !is_of_weights && !lacks_ranks_) continue;
    if (LoggedEvent* like = find_like(events, event)) {
      if (lacks_ranks_) like->event.action = event.action;
      continue;
    }
    event.batch = event.since_batch = series_.steps[row];
    event.value = event.expected = event.limit = not_on_record;
    const auto signal = std::ranges::find(series_.signals, event.signal, &SignalSeries::name);
    if (signal != series_.signals.end() && !event.transient &&
        event.kind != EventKind::non_finite) {
      event.value = signal->values[row].value_or(not_on_record);
    }
    events.push_back({.event = std::move(event), .is_recorded = true});
  }
}

void RecordFollower::add_return(const Return& back, std::vector<LoggedEvent>& events) const {
  const RecoveryLine* recovery = run().recovery_of(back);
  Event event = run().trouble_of(back);
  if (recovery != nullptr) {
    event.cause = recovery->cause;
    events.clear();
  }
  LoggedEvent* like = find_like(events, event);
  if (like == nullptr || like->event.action != event.action || like->is_recorded) {
    like = like != nullptr ? like : &events.emplace_back();
    *like = {.event = std::move(event), .is_recorded = true};
  }
  like->remark = fmt::format("The run went back to batch {}", back.to_batch);
  if (recovery != nullptr && recovery->cap) {
    like->remark += fmt::format(", and capped the learning rate at {:.3g}", *recovery->cap);
  }
  like->remark += '.';
}

}  // namespace spikeguard::analysis
