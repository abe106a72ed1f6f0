#include "decide/events.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "spikeguard/detail/options.hpp"

namespace spikeguard {
namespace {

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
  Grade grade = Grade::known;
};

Flaggers flaggers_of(const BatchScores& scores, std::size_t signal, EventKind kind) {
  Flaggers flaggers;
  for (const RankReport& report : scores.reports) {
    for (const Flag& flag : report.flags) {
      if (flag.signal != signal || flag.judgement.event != kind) continue;
      if (flag.grade == Grade::known) continue;
      flaggers.grade = std::max(flaggers.grade, flag.grade);
      flaggers.ranks.push_back(report.rank);
      if (flaggers.flag == nullptr || flag.judgement.score > flaggers.flag->judgement.score) {
        flaggers.worst = &report;
        flaggers.flag = &flag;
      }
    }
  }
  return flaggers;
}

// Training does not make garbage easier, and an ordinary gradient makes an ordinary update.
bool is_only_a_hard_batch(const BatchScores& scores) {
  const MeanScore& gradient = scores.means[grad_norm_signal];
  if (!gradient.value || gradient.is_event()) return false;
  const auto is_slight = [&](double loss) {
    return scores.experience[loss_signal].is_slight_beside_ordinary_gradient(loss);
  };
  for (const RankReport& report : scores.reports) {
    for (const Flag& flag : report.flags) {
      if (flag.signal == grad_norm_signal && flag.grade != Grade::known) return false;
      if (flag.signal == loss_signal && !is_slight(flag.value)) return false;
    }
  }
  const auto mean = scores.means[loss_signal].value;
  return mean && is_slight(*mean);
}

void add_cause(const BatchScores& scores, const RankReport* worst, Event& event) {
  if (scores.reports.empty()) return;
  if (worst == nullptr) {
    worst = &*std::ranges::max_element(scores.reports, {}, &RankReport::gradient_norm);
  }
  if (event.kind == EventKind::spike) event.parameters = worst->largest_gradients;
  if (event.kind == EventKind::non_finite) event.origin = worst->origin;
  if (is_non_finite_gradient(event)) event.parameters = worst->non_finite_gradient;
}

std::optional<Trouble> trouble_of(const BatchScores& scores, std::size_t signal, EventKind kind,
                                  const Exclusions& exclusions) {
  const MeanScore& mean = scores.means[signal];
  Flaggers flaggers = flaggers_of(scores, signal, kind);
  // A level that all ranks share explains each rank's own surprise, unless that one is gross.
  const bool is_explained = flaggers.grade != Grade::gross || mean.grade == Grade::gross;
  if (kind == EventKind::spike && mean.judgement.event == EventKind::level_shift && is_explained) {
    return {};
  }
  const bool mean_flagged = mean.is_event() && mean.judgement.event == kind;
  if (flaggers.flag == nullptr && !mean_flagged) return {};

  const Flag shown =
      flaggers.flag != nullptr ? *flaggers.flag : Flag{signal, *mean.value, mean.judgement, {}};
  const Signal& spec = scores.signals[signal];
  const Experience& experience = scores.experience[signal];
  const std::int64_t age = std::max(shown.judgement.age, mean_flagged ? mean.judgement.age : 0);
  const Onset onset =
      age > 0 ? experience.onset(scores.batch, age, exclusions) : Onset{scores.batch, scores.batch};
  // To let the batch pass, an option has to satisfy the stricter of the two detectors.
  const bool mean_stricter = mean_flagged && mean.judgement.score > shown.judgement.score;
  Trouble trouble{.event = {.kind = kind,
                            .signal = spec.name,
                            .batch = scores.batch,
                            .since_batch = onset.since_batch,
                            .value = shown.value,
                            .expected = shown.judgement.expected,
                            .limit = shown.judgement.limit,
                            .ranks = flaggers.flag != nullptr ? std::move(flaggers.ranks)
                                                              : all_ranks(scores.ranks),
                            .host = flaggers.worst != nullptr ? flaggers.worst->host : "",
                            .micro_batch = shown.micro_batch},
                  .grade = mean_flagged ? std::max(mean.grade, flaggers.grade) : flaggers.grade,
                  .onset = onset,
                  .has_lasted = experience.has_lasted(),
                  .is_moderate = experience.is_moderate(shown.value),
                  .is_steady_step = !mean_flagged || experience.is_steady_step(*mean.value),
                  .is_at_a_meant_level = experience.is_at_a_meant_level()};
  if (signal == loss_signal && kind == EventKind::spike && trouble.grade == Grade::unusual &&
      is_only_a_hard_batch(scores)) {
    trouble.grade = Grade::mild;
  }
  // In a run that is going wrong, a higher threshold would only hide it.
  if (experience.course().is_well() && !experience.has_lasted()) {
    trouble.lenient_option = lenient_option(spec.options.detector, spec.prefix,
                                            mean_stricter ? mean.judgement : shown.judgement);
  }
  add_cause(scores, flaggers.worst, trouble.event);
  return trouble;
}

}  // namespace

bool is_worth_an_experiment(const Trouble& trouble) {
  const Event& event = trouble.event;
  if (event.signal != loss_name && event.signal != grad_norm_name) return false;
  return event.kind == EventKind::non_finite ||
         (event.kind == EventKind::spike && trouble.grade >= Grade::unusual);
}

bool is_non_finite_gradient(const Event& event) {
  return event.kind == EventKind::non_finite && event.signal == grad_norm_name;
}

std::vector<int> all_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<Trouble> find_troubles(const BatchScores& scores, const Exclusions& exclusions) {
  if (auto event = non_finite_weights(scores)) return {{.event = std::move(*event)}};
  std::vector<Trouble> troubles;
  for (std::size_t signal = 0; signal < scores.signals.size(); ++signal) {
    for (const EventKind kind :
         {EventKind::non_finite, EventKind::spike, EventKind::level_shift, EventKind::drift}) {
      if (auto trouble = trouble_of(scores, signal, kind, exclusions)) {
        troubles.push_back(std::move(*trouble));
      }
    }
  }
  return troubles;
}

std::optional<Trouble> find_slow_rise(const BatchScores& scores) {
  const auto rise = scores.experience[loss_signal].rise();
  if (!rise) return std::nullopt;
  return Trouble{.event = {.kind = EventKind::drift,
                           .signal = std::string(loss_name),
                           .batch = scores.batch,
                           .since_batch = rise->since_batch,
                           .value = rise->level,
                           .expected = rise->from,
                           .limit = rise->limit,
                           .ranks = all_ranks(scores.ranks)},
                 .grade = rise->is_ruin ? Grade::ruin : Grade::unusual};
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
