#include <cmath>

#include <fmt/format.h>

#include "guard/events.hpp"
#include "guard/policy.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/verdict.hpp"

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

std::string why_raised(const Verdict& verdict) {
  if (verdict.events.empty()) return verdict.reason;
  const std::string sentence = describe(deciding_event(verdict));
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

std::string describe_beside(const Event& event) {
  return fmt::format("batch {}: also, {}{}.", event.batch, what_happened(event),
                     where_it_happened(event));
}

TrainingSpikeException::TrainingSpikeException(Verdict verdict)
    : Error(why_raised(verdict)), verdict_(std::make_shared<Verdict>(std::move(verdict))) {}

}  // namespace spikeguard
