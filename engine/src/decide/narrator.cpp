#include "decide/narrator.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "decide/wording.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

// An incident is over after this many batches with no event.
constexpr std::int64_t calm_batches = 3;

// Two events of an incident tell the same story if this is the same.
std::string turn_of(const Verdict& verdict, const Event& event) {
  const bool gives_up = verdict.action == Action::raise;
  return fmt::format("{} {} {} {} {} {}", event.signal, to_string(event.kind),
                     to_string(event.action), event.ranks.size() == 1 ? event.ranks.front() : -1,
                     event.remedy.empty(), gives_up ? "" : verdict.reason);
}

}  // namespace

// One long rise is many drifts. It is told again each time that it has doubled.
bool Narrator::continues_drift(const Event& event) {
  if (event.kind != EventKind::drift || event.action != Action::observe) return false;
  const auto [found, is_first] =
      drifts_.try_emplace(event.signal, Drift{event.batch, event.expected, event.value});
  if (is_first) return false;
  Drift& told = found->second;
  if (event.batch <= told.batch) return true;
  const double rise = told.to - told.from;
  const bool has_recovered = (event.expected - told.from) / rise < 0.5;
  const bool has_doubled = (event.value - told.from) / rise >= 2;
  if (!has_recovered && !has_doubled) return true;
  told = {event.batch, has_recovered ? event.expected : told.from, event.value};
  return false;
}

bool Narrator::is_news(const Verdict& verdict) {
  const Event& cause = detail::deciding_event(verdict);
  if (!incident_) incident_ = {.batches = {verdict.batch, verdict.batch}};
  Incident& incident = *incident_;
  const bool is_first = incident.turns.empty();
  const bool is_new_turn = incident.turns.insert(turn_of(verdict, cause)).second;
  // The gradient follows whatever happens to the loss.
  incident.is_of_gradient = incident.is_of_gradient && cause.signal == grad_norm_name;
  const bool is_echo =
      !incident.is_of_gradient && cause.signal == grad_norm_name && cause.action == Action::observe;
  const bool interrupts = verdict.action >= Action::rollback && !watched_;
  const bool news = is_first || interrupts || cause.transient || (is_new_turn && !is_echo);

  if (verdict.action > incident.action) {
    incident.action = verdict.action;
    incident.batches.first = verdict.batch;
    incident.count = 0;
  }
  if (verdict.action == incident.action) ++incident.count;
  incident.batches.last = verdict.batch;
  if (news || verdict.action == incident.action) incident.is_told = news;
  return news;
}

std::optional<std::string> Narrator::sum_up() {
  const auto incident = std::exchange(incident_, std::nullopt);
  if (!incident || incident->is_told || incident->action == Action::observe) return std::nullopt;
  return fmt::format("batches {}-{}: this happened {} times in all, and each time {}.",
                     incident->batches.first, incident->batches.last, incident->count,
                     what_is_done(incident->action, watched_));
}

// Speaks up at a rank's third such batch and each time that count has doubled, if the other ranks
// together have far fewer.
std::optional<std::string> Narrator::count(const Event& event) {
  const bool sudden = event.kind == EventKind::spike || event.kind == EventKind::non_finite;
  if (ranks_ == 1 || !sudden || event.ranks.size() != 1 || event.host.empty()) return std::nullopt;
  if (event.action == Action::observe && !event.transient) return std::nullopt;
  SpoiltBatches& spoilt = spoilt_by_rank_[event.ranks.front()];
  const bool is_same_fault = spoilt.count > 0 && spoilt.last == event.batch;
  spoilt.last = event.batch;
  if (is_same_fault) return std::nullopt;
  ++spoilt.count;
  ++spoilt_in_all_;
  if (event.transient) ++spoilt.transient;
  // The loss comes first among a batch's events.
  const bool is_wild = event.kind == EventKind::non_finite || event.value > 100 * event.expected;
  if (event.signal == grad_norm_name && is_wild) ++spoilt.gradient_only;
  if (spoilt.count < spoilt.report_at || 4 * spoilt.count < 3 * spoilt_in_all_) return std::nullopt;
  spoilt.report_at = 2 * spoilt.count;

  std::string advice = "check the data that it reads";
  if (spoilt.transient > 0) {
    advice = fmt::format("{} of them did not repeat, so check its hardware", spoilt.transient);
  } else if (spoilt.gradient_only == spoilt.count) {
    advice =
        "its loss was ordinary each time, so run those batches on another host, and suspect its "
        "hardware if they are sound there";
  }
  return fmt::format(
      "rank {} on host {} was at fault in {} of the {} batches that a single rank spoilt; {}",
      event.ranks.front(), printable(event.host), spoilt.count, spoilt_in_all_, advice);
}

std::vector<std::string> Narrator::lines_for(const Verdict& verdict) {
  std::vector<std::string> lines;
  const bool is_over = incident_ && (verdict.batch - incident_->batches.last > calm_batches ||
                                     verdict.batch <= incident_->batches.last);
  if (is_over) {
    if (auto line = sum_up()) lines.push_back(std::move(*line));
  }
  if (verdict.events.empty()) return lines;
  const bool is_old_drift =
      verdict.action == Action::observe && continues_drift(verdict.events.front()) &&
      std::ranges::all_of(verdict.events,
                          [](const Event& each) { return each.kind == EventKind::drift; });
  if (is_old_drift) return lines;
  if (is_news(verdict)) lines.push_back(describe(verdict, watched_));
  for (const Event& event : verdict.events) {
    auto line = verdict.cause == Cause::state ? std::nullopt : count(event);
    if (line && incident_ && !std::exchange(incident_->has_named_a_rank, true)) {
      lines.push_back(std::move(*line));
    }
  }
  if (verdict.rollback && !watched_) rolled_back_ = verdict.rollback->excluded;
  return lines;
}

bool Narrator::has_told_of_excluding(std::int64_t batch) const {
  return rolled_back_ && batch <= rolled_back_->last;
}

}  // namespace spikeguard
