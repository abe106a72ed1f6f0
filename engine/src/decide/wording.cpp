#include "decide/wording.hpp"

#include <cmath>

#include <fmt/format.h>

#include "decide/events.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

std::string what_happened(const Event& event) {
  if (event.signal == weights_name) return "the weights are not finite";
  if (is_non_finite_gradient(event)) return "a gradient is not finite";
  const std::string signal = printable(event.signal);
  switch (event.kind) {
    case EventKind::non_finite:
      return fmt::format("{} is {}", signal, std::isnan(event.value) ? NAN : event.value);
    case EventKind::spike:
      return fmt::format("{} spiked to {:.4g}", signal, event.value);
    case EventKind::drift:
      return fmt::format("{} has drifted since batch {} to {:.4g}", signal, event.since_batch,
                         event.value);
    case EventKind::level_shift:
      break;
  }
  return fmt::format("{} has stayed since batch {} at a new level of {:.4g}", signal,
                     event.since_batch, event.value);
}

std::string where_it_happened(const Event& event) {
  std::string text;
  if (!event.ranks.empty()) text += " on " + name_ranks(event.ranks);
  if (!event.host.empty()) {
    text += fmt::format(" ({}host {})", event.ranks.size() > 1 ? "worst on " : "",
                        printable(event.host));
  }
  if (event.micro_batch) text += fmt::format(" in micro-batch {}", *event.micro_batch);
  if (event.kind != EventKind::non_finite && std::isfinite(event.expected)) {
    text += fmt::format(", where {:.4g} was expected", event.expected);
    if (std::isfinite(event.limit)) text += fmt::format(" and the limit is {:.4g}", event.limit);
  }
  if (!event.parameters.empty()) {
    text += event.kind == EventKind::non_finite ? ", first in " : ", with most of the gradient in ";
    text += printable(event.parameters);
  }
  return text;
}

std::string_view what_was_done(const Event& event) {
  if (event.transient) {
    return "the batch was run again and that attempt counts, since the fault did not come back, "
           "which points at the hardware or at a race";
  }
  switch (event.action) {
    case Action::observe:
      return event.kind == EventKind::level_shift ? "the level is accepted" : "it is only reported";
    case Action::clip:
      return "the gradient is scaled down to the limit";
    case Action::zero:
      return "those elements are set to 0";
    case Action::skip:
      return "the batch is skipped";
    case Action::rollback:
      return "the run rolls back";
    case Action::raise:
      break;
  }
  return "the guard raises";
}

// For an event of a batch whose fate another event decided.
std::string describe_beside(const Event& event) {
  return fmt::format("batch {}: also, {}{}.", event.batch, what_happened(event),
                     where_it_happened(event));
}

std::string describe_rollback(const Rollback& rollback) {
  const auto [first, last] = rollback.excluded;
  std::string text =
      fmt::format("rollback, attempt {}: back to the checkpoint at batch {}, and {} excluded",
                  rollback.attempt, rollback.to_batch,
                  first == last ? fmt::format("batch {} is", last)
                                : fmt::format("batches {}-{} are", first, last));
  if (rollback.lr_batches > 0) {
    text += fmt::format("; the learning rate is multiplied by {:g} for the next {} batches",
                        rollback.lr_scale, rollback.lr_batches);
  }
  return text;
}

std::string why_raised(const Verdict& verdict) {
  if (verdict.events.empty()) return verdict.reason;
  const std::string sentence = describe(detail::deciding_event(verdict));
  return verdict.reason.empty() ? sentence : fmt::format("{}; {}", verdict.reason, sentence);
}

}  // namespace

std::string describe(const Event& event) {
  std::string text =
      fmt::format("batch {}: {}{}", event.batch, what_happened(event), where_it_happened(event));
  if (!event.origin.empty()) text += "; it began as " + printable(event.origin);
  text += fmt::format("; {}", what_was_done(event));
  if (!event.remedy.empty() && !event.transient) text += "; " + printable(event.remedy);
  return text + ".";
}

TrainingSpikeException::TrainingSpikeException(Verdict verdict)
    : Error(why_raised(verdict)), verdict_(std::make_shared<Verdict>(std::move(verdict))) {}

// Speaks up at a rank's third such batch and each time that count has doubled, if the other ranks
// together have far fewer.
std::optional<std::string> Narrator::count(const Event& event) {
  const bool sudden = event.kind == EventKind::spike || event.kind == EventKind::non_finite;
  if (ranks_ == 1 || !sudden || event.ranks.size() != 1 || event.host.empty()) return std::nullopt;
  SpoiltBatches& spoilt = spoilt_by_rank_[event.ranks.front()];
  if (spoilt.last == event.batch) return std::nullopt;
  spoilt.last = event.batch;
  ++spoilt.count;
  ++spoilt_in_all_;
  if (spoilt.count < spoilt.report_at || 4 * spoilt.count < 3 * spoilt_in_all_) return std::nullopt;
  spoilt.report_at = 2 * spoilt.count;
  return fmt::format(
      "rank {} on host {} was at fault in {} of the {} batches that a single rank spoilt; check "
      "its hardware and its data",
      event.ranks.front(), printable(event.host), spoilt.count, spoilt_in_all_);
}

std::vector<std::string> Narrator::lines_for(const Verdict& verdict, bool lacks_checkpoint) {
  std::vector<std::string> lines;
  for (const Event& event : verdict.events) {
    if (verdict.applied) {
      lines.push_back(describe(event));
    } else if (&event == &detail::deciding_event(verdict)) {
      lines.insert(lines.begin(), describe(event));
    } else {
      lines.push_back(describe_beside(event));
    }
  }
  for (const Event& event : verdict.events) {
    if (auto line = count(event)) lines.push_back(std::move(*line));
  }
  for (const Event& event : verdict.events) {
    const bool is_new_level = event.kind == EventKind::level_shift && event.signal == loss_name;
    if (!is_new_level || !verdict.applied || !lacks_checkpoint) continue;
    lines.push_back(
        fmt::format("there is no checkpoint to roll back to; if this level is damage, exclude the "
                    "last batches trained before batch {} and restart",
                    event.since_batch));
  }
  if (verdict.rollback) lines.push_back(describe_rollback(*verdict.rollback));
  if (!verdict.reason.empty()) lines.push_back(verdict.reason);
  return lines;
}

std::string events_in_short(const Verdict& verdict) {
  if (verdict.excluded) return "excluded";
  if (verdict.overflow) return "overflow";
  std::string text;
  for (const Event& event : verdict.events) {
    text +=
        fmt::format("{}{} {}: {}", text.empty() ? "" : "; ", event.signal, to_string(event.kind),
                    event.transient ? "transient" : to_string(event.action));
  }
  return text;
}

}  // namespace spikeguard
