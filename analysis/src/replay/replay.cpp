#include "analysis/replay.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>

#include "replay/record_follower.hpp"

namespace spikeguard::analysis {
namespace {

// Events that follow each other within this many rows are one incident.
constexpr std::size_t incident_gap = 10;

GuardOptions with_signals_of(const Series& series, GuardOptions options) {
  check_series(series);
  for (const SignalSeries& signal : series.signals) signal_options(options, signal.name);
  options.enabled = true;
  options.log = [](std::string_view) {};
  return options;
}

std::size_t signal_number(const GuardOptions& options, const std::string& name) {
  if (name == "loss") return loss_signal;
  if (name == "grad_norm") return grad_norm_signal;
  const auto place = std::distance(options.signals.begin(), options.signals.find(name));
  return grad_norm_signal + 1 + static_cast<std::size_t>(place);
}

// More rows than any of the detectors remembers.
std::size_t detector_memory(const GuardOptions& options) {
  int window = std::max(options.loss.detector.window, options.grad_norm.detector.window);
  for (const auto& [name, signal] : options.signals) {
    window = std::max(window, signal.detector.window);
  }
  return 1024 + 2 * static_cast<std::size_t>(window);
}

}  // namespace

SignalOptions& signal_options(GuardOptions& options, const std::string& name) {
  if (name == "loss") return options.loss;
  if (name == "grad_norm") return options.grad_norm;
  return options.signals[name];
}

double severity(const Event& event) {
  if (!std::isfinite(event.value)) return std::numeric_limits<double>::infinity();
  const double ratio = (event.value - event.expected) / (event.limit - event.expected);
  return std::isfinite(ratio) ? ratio : 1;
}

std::size_t Replay::flagged_rows() const {
  std::size_t count = 0;
  for (std::size_t i = 0; i < events.size(); ++i) {
    if (i == 0 || events[i].row != events[i - 1].row) ++count;
  }
  return count;
}

BatchRange Replay::steps_of(const Incident& incident) const {
  return {events[incident.first].event.batch, events[incident.last].event.batch};
}

Replayer::Replayer(const Series& series, GuardOptions options, bool with_traces)
    : series_(&series),
      options_(with_signals_of(series, std::move(options))),
      ranks_(series.ranks()),
      job_(options_, ranks_) {
  for (const SignalSeries& signal : series.signals) {
    numbers_.push_back(signal_number(options_, signal.name));
  }
  if (with_traces) result_.traces.resize(series.signals.size());
  if (series.own) follower_ = std::make_unique<RecordFollower>(series, options_);
}

Replayer::~Replayer() = default;

void Replayer::catch_up() {
  for (; next_row_ < series_->rows(); ++next_row_) {
    const std::size_t row = next_row_;
    const bool goes_back = !lineage_.empty() && series_->restarts_at(row) &&
                           (!follower_ || series_->steps[row] <= series_->steps[lineage_.back()]);
    if (follower_ && !goes_back) keep_state_before(row);
    Verdict verdict = goes_back ? judge_after_restart(row) : judge(row);
    lineage_.push_back(row);
    record(row, std::move(verdict));
    if (const Return* back = follower_ ? follower_->take_return(row) : nullptr) {
      go_back(back->to_batch);
    }
  }
}

void Replayer::keep_state_before(std::size_t row) {
  if (targets_known_ != series_->own->all_returns.size()) {
    for (const Return& back : series_->own->all_returns) states_.try_emplace(back.to_batch);
    targets_known_ = series_->own->all_returns.size();
  }
  const std::int64_t last = lineage_.empty() ? -1 : series_->steps[lineage_.back()];
  for (auto state = states_.upper_bound(last);
       state != states_.end() && state->first <= series_->steps[row]; ++state) {
    state->second = job_.save();
  }
}

// A followed run's return is known too late to keep the state, which is then learnt again.
void Replayer::go_back(std::int64_t step) {
  while (!lineage_.empty() && series_->steps[lineage_.back()] >= step) lineage_.pop_back();
  if (const auto kept = states_.find(step); kept != states_.end() && !kept->second.empty()) {
    return job_.load(kept->second);
  }
  // A log whose steps jump back on every other row must still take linear time.
  const std::size_t allowance = 100'000 + 8 * next_row_ - relearnt_rows_;
  start_job(std::min({lineage_.size(), detector_memory(options_), allowance}));
}

Verdict Replayer::judge(std::size_t row) {
  const Circumstances circumstances = follower_ ? follower_->prepare(job_, row) : Circumstances();
  for (std::size_t i = 0; i < numbers_.size(); ++i) {
    const SignalSeries& signal = series_->signals[i];
    const std::optional<double>& value = signal.values[row];
    bool any_rank = false;
    for (std::size_t rank = 0; rank < signal.ranks.size(); ++rank) {
      const std::optional<double>& own = signal.ranks[rank][row];
      if (!own) continue;
      job_.observe(static_cast<int>(rank), numbers_[i], *own);
      any_rank = true;
    }
    if (!value) continue;
    if (any_rank || (ranks_ > 1 && std::isfinite(*value))) {
      job_.observe_mean(numbers_[i], *value);
    } else {
      job_.observe(0, numbers_[i], *value);
    }
  }
  return job_.check(circumstances);
}

void Replayer::start_job(std::size_t rows_to_relearn) {
  job_ = SimulatedJob(options_, ranks_);
  if (follower_) follower_->start_again();
  job_start_ = lineage_.size() - rows_to_relearn;
  for (std::size_t at = job_start_; at < lineage_.size(); ++at) judge(lineage_[at]);
  relearnt_rows_ += rows_to_relearn;
}

Verdict Replayer::judge_after_restart(std::size_t row) {
  go_back(series_->steps[row]);
  Verdict verdict = judge(row);
  const auto is_jump = [](const Event& event) { return std::isfinite(event.value); };
  if (std::ranges::none_of(verdict.events, is_jump)) return verdict;
  start_job(0);
  return judge(row);
}

void Replayer::record(std::size_t row, Verdict verdict) {
  constexpr double nothing = std::numeric_limits<double>::quiet_NaN();
  for (std::size_t i = 0; i < result_.traces.size(); ++i) {
    const Reading& reading = job_.readings()[numbers_[i]];
    result_.traces[i].expected.push_back(reading.expected.value_or(nothing));
    result_.traces[i].limit.push_back(reading.limit.value_or(nothing));
  }
  if (job_.recurred()) result_.recurring_rows.push_back(row);
  std::vector<LoggedEvent> events;
  if (verdict.action != Action::raise) verdict.reason.clear();
  for (Event& event : verdict.events) {
    if (!follower_) {
      const auto since = static_cast<std::size_t>(std::clamp<std::int64_t>(
          event.since_batch, 0, static_cast<std::int64_t>(lineage_.size() - job_start_) - 1));
      event.since_batch = series_->steps[lineage_[job_start_ + since]];
      event.batch = series_->steps[row];
    }
    const bool is_undecided = job_.would_experiment(event);
    events.push_back({.event = std::move(event),
                      .stop_reason = std::exchange(verdict.reason, {}),
                      .is_undecided = is_undecided});
  }
  if (follower_) follower_->complete(row, events);
  for (LoggedEvent& logged : events) {
    logged.row = row;
    // The simulated ranks run nowhere.
    if (!logged.is_recorded) logged.event.host.clear();
    result_.events.push_back(std::move(logged));
    join_incident(result_.events.size() - 1);
  }
}

void Replayer::join_incident(std::size_t index) {
  const std::vector<LoggedEvent>& events = result_.events;
  const Event& event = events[index].event;
  bool continues = index > 0 && events[index].row - events[index - 1].row <= incident_gap;
  if (continues) {
    for (std::size_t row = events[index - 1].row + 1; row <= events[index].row; ++row) {
      if (series_->restarts_at(row)) continues = false;
    }
  }
  if (!continues) result_.incidents.push_back({index, index, index, event.action});

  Incident& incident = result_.incidents.back();
  incident.last = index;
  incident.action = std::max(incident.action, event.action);
  const auto weight = [this](const Event& of) {
    const auto number = static_cast<std::int64_t>(signal_number(options_, of.signal));
    return std::pair(-number, severity(of));
  };
  if (weight(event) > weight(events[incident.worst].event)) incident.worst = index;
}

Replay replay(const Series& series, const GuardOptions& options, bool with_traces) {
  Replayer replayer(series, options, with_traces);
  replayer.catch_up();
  return std::move(replayer).result();
}

}  // namespace spikeguard::analysis
