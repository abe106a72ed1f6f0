#include "decide/events.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "spikeguard/detail/options.hpp"

namespace spikeguard {
namespace {

// The batch that a detector judged `age` values ago. Skipped batches were judged; others not.
std::int64_t batch_of_age(std::int64_t batch, std::int64_t age, const Exclusions& exclusions) {
  for (; age > 0 && batch > 0; --age) {
    batch = exclusions.skip_at(batch - 1) != nullptr ? batch - 1 : exclusions.trained_before(batch);
  }
  return std::max<std::int64_t>(batch, 0);
}

std::optional<Event> non_finite_weights(const BatchScores& scores) {
  constexpr double unknown = std::numeric_limits<double>::quiet_NaN();
  std::optional<Event> event;
  for (const RankReport& report : scores.reports) {
    if (!report.non_finite_weight) continue;
    if (!event) {
      event = Event{.kind = EventKind::non_finite,
                    .signal = std::string(weights_name),
                    .batch = scores.batch,
                    .since_batch = scores.batch,
                    .value = unknown,
                    .expected = unknown,
                    .limit = unknown,
                    .host = report.host,
                    .parameters = *report.non_finite_weight};
    }
    event->ranks.push_back(report.rank);
  }
  return event;
}

// Who flagged one kind of event in one signal, and which of them is the worst.
struct Flaggers {
  std::vector<int> ranks;
  const RankReport* worst = nullptr;
  const Flag* flag = nullptr;
};

Flaggers flaggers_of(const BatchScores& scores, std::size_t signal, EventKind kind) {
  Flaggers flaggers;
  for (const RankReport& report : scores.reports) {
    for (const Flag& flag : report.flags) {
      if (flag.signal != signal || flag.judgement.event != kind) continue;
      flaggers.ranks.push_back(report.rank);
      if (flaggers.flag == nullptr || flag.judgement.score > flaggers.flag->judgement.score) {
        flaggers.worst = &report;
        flaggers.flag = &flag;
      }
    }
  }
  return flaggers;
}

void add_cause(const BatchScores& scores, const RankReport* worst, Event& event) {
  if (scores.reports.empty()) return;
  if (worst == nullptr) {
    worst = &*std::ranges::max_element(scores.reports, {}, &RankReport::gradient_norm);
  }
  if (event.kind == EventKind::spike) event.parameters = worst->largest_gradients;
  if (event.kind == EventKind::non_finite) event.origin = worst->origin;
  if (is_non_finite_gradient(event)) {
    event.parameters = worst->non_finite_gradient;
    event.remedy = "on_non_finite_gradient sets the action";
  }
}

std::optional<Event> event_of(const BatchScores& scores, std::size_t signal, EventKind kind,
                              const Exclusions& exclusions) {
  const MeanScore& mean = scores.means[signal];
  // A level that all ranks share explains each rank's own surprise.
  if (kind == EventKind::spike && mean.judgement.event == EventKind::level_shift) return {};
  const bool mean_flagged = mean.judgement.event == kind;
  Flaggers flaggers = flaggers_of(scores, signal, kind);
  if (flaggers.flag == nullptr && !mean_flagged) return {};

  const Flag shown =
      flaggers.flag != nullptr ? *flaggers.flag : Flag{signal, *mean.value, mean.judgement, {}};
  if (flaggers.flag == nullptr) {
    flaggers.ranks.resize(scores.ranks);
    std::iota(flaggers.ranks.begin(), flaggers.ranks.end(), 0);
  }
  const Signal& spec = scores.signals[signal];
  const std::int64_t age = std::max(shown.judgement.age, mean_flagged ? mean.judgement.age : 0);
  // To let the batch pass, an option has to satisfy the stricter of the two detectors.
  const bool mean_stricter = mean_flagged && mean.judgement.score > shown.judgement.score;
  Event event{.kind = kind,
              .signal = spec.name,
              .batch = scores.batch,
              .since_batch = batch_of_age(scores.batch, age, exclusions),
              .value = shown.value,
              .expected = shown.judgement.expected,
              .limit = shown.judgement.limit,
              .ranks = std::move(flaggers.ranks),
              .host = flaggers.worst != nullptr ? flaggers.worst->host : "",
              .micro_batch = shown.micro_batch,
              .remedy = remedy(spec.options.detector, spec.prefix,
                               mean_stricter ? *mean.value : shown.value,
                               mean_stricter ? mean.judgement : shown.judgement)};
  add_cause(scores, flaggers.worst, event);
  return event;
}

}  // namespace

bool is_non_finite_gradient(const Event& event) {
  return event.kind == EventKind::non_finite && event.signal == grad_norm_name;
}

std::vector<Event> find_events(const BatchScores& scores, const Exclusions& exclusions) {
  if (auto event = non_finite_weights(scores)) return {std::move(*event)};
  std::vector<Event> events;
  for (std::size_t signal = 0; signal < scores.signals.size(); ++signal) {
    for (const EventKind kind :
         {EventKind::non_finite, EventKind::spike, EventKind::level_shift, EventKind::drift}) {
      if (auto event = event_of(scores, signal, kind, exclusions)) {
        events.push_back(std::move(*event));
      }
    }
  }
  // Letting the loss pass would not save a batch whose gradients are not finite either.
  if (events.size() > 1 && events[0].kind == EventKind::non_finite &&
      events[0].signal == loss_name && std::ranges::any_of(events, is_non_finite_gradient)) {
    events[0].remedy = "on_spike sets the action";
  }
  return events;
}

std::vector<FlaggedValue> flagged_values(const BatchScores& scores) {
  std::vector<FlaggedValue> values;
  for (std::size_t signal = 0; signal < scores.signals.size(); ++signal) {
    const std::string& name = scores.signals[signal].name;
    std::vector<FlaggedValue> own;
    for (const RankReport& report : scores.reports) {
      for (const Flag& flag : report.flags) {
        if (flag.signal != signal || !flag.judgement.event) continue;
        own.push_back({name, report.rank, flag.value});
      }
    }
    const MeanScore& mean = scores.means[signal];
    if (mean.value && (mean.judgement.event || !own.empty())) {
      values.push_back({name, std::nullopt, *mean.value});
    }
    values.insert(values.end(), own.begin(), own.end());
  }
  return values;
}

}  // namespace spikeguard
