#include "decide/wording.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "decide/sequence.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/run_folder.hpp"

namespace spikeguard {
namespace {

constexpr std::string_view overflow_in_short = "overflow";
constexpr std::string_view announced_in_short = "change announced";
constexpr std::string_view transient_in_short = "transient";

std::string what_happened(const Event& event, std::string_view unit = "batch") {
  if (is_dropped(event)) return "the program has dropped it";
  if (event.signal == weights_name) return "the weights are not finite";
  if (is_non_finite_gradient(event)) return "a gradient is not finite";
  const std::string signal = printable(event.signal);
  switch (event.kind) {
    case EventKind::non_finite:
      return fmt::format("{} is {}", signal, std::isnan(event.value) ? NAN : event.value);
    case EventKind::spike:
      return fmt::format("{} spiked to {:.4g}", signal, event.value);
    case EventKind::drift:
      return fmt::format("{} has drifted since {} {} to {:.4g}", signal, unit, event.since_batch,
                         event.value);
    case EventKind::level_shift:
      break;
  }
  return fmt::format("{} has stayed since {} {} at a new level of {:.4g}", signal, unit,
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
    if (std::isfinite(event.limit) && event.limit != event.expected)
      text += fmt::format(" and the limit is {:.4g}", event.limit);
  }
  if (!event.parameters.empty()) {
    text += event.kind == EventKind::non_finite ? ", first in " : ", with most of the gradient in ";
    text += printable(event.parameters);
  }
  return text;
}

std::string what_became_of(const Event& event, bool watched) {
  if (event.transient) {
    return "the batch was run again and that attempt counts, since the fault did not come back, "
           "which points at the hardware or at a race";
  }
  if (event.dropped_samples > 0) return "the batch is trained on without its broken samples";
  const bool accepts = event.action == Action::observe && event.kind == EventKind::level_shift;
  return accepts ? "the level is accepted"
                 : what_is_done(event.action, watched && !is_dropped(event));
}

std::string event_and_place(const Event& event) {
  return fmt::format("batch {}: {}", event.batch, describe_trouble(event));
}

std::string advice_of(const Event& event) {
  return event.remedy.empty() || event.transient ? "" : "; " + printable(event.remedy);
}

std::string describe_rollback(const Rollback& rollback) {
  const auto [first, last] = rollback.excluded;
  if (last < first) {
    return fmt::format("return, attempt {}: back to batch {}, and nothing is excluded",
                       rollback.attempt, rollback.to_batch);
  }
  std::string text = fmt::format("rollback, attempt {}: back to batch {}, and {} excluded",
                                 rollback.attempt, rollback.to_batch,
                                 first == last ? fmt::format("batch {} is", last)
                                               : fmt::format("batches {}-{} are", first, last));
  if (rollback.lr_batches > 0) {
    text += fmt::format("; the learning rate is multiplied by {:g} for the next {} batches",
                        rollback.lr_scale, rollback.lr_batches);
  }
  return text;
}

constexpr std::string_view if_planned =
    "if the change is planned, tell the guard with announce_change";

std::string advice_on_ruin(const Event& event, const History& history) {
  const auto points = history.restore_points;
  const auto after = std::ranges::upper_bound(points, event.since_batch);
  const std::string way_back =
      after == points.begin()
          ? fmt::format("and start again from batch {} or earlier", event.since_batch)
          : fmt::format(
                "move the files numbered above {} out of the folder "
                "checkpoints, and start again from that good one",
                *(after - 1));
  return fmt::format(
      "that is far worse than the untrained model, most often from too high a learning rate: "
      "lower it, {}; if this loss rises by design, set loss.on_level_shift to observe",
      way_back);
}

std::string advice_on_level(const Trouble& trouble, const History& history) {
  const Event& event = trouble.event;
  if (event.action == Action::raise) {
    return fmt::format("check the learning rate, and the data since batch {}; {}",
                       event.since_batch, if_planned);
  }
  if (trouble.grade == Grade::gross) {
    return fmt::format("check the data since batch {}; {}", event.since_batch, if_planned);
  }
  if (event.action == Action::rollback) return std::string(if_planned);
  if (trouble.is_planned) return "if you planned it, announce_change spares it the rollback";
  if (event.action == Action::observe && event.signal == loss_name &&
      trouble.grade == Grade::unusual && history.restore_points.empty()) {
    return fmt::format(
        "there is no checkpoint to roll back to; if this level is damage, exclude the last batches "
        "trained before batch {} and restart",
        event.since_batch);
  }
  return {};
}

}  // namespace

std::string describe_trouble(const Event& event, std::string_view unit) {
  std::string text = what_happened(event, unit) + where_it_happened(event);
  if (!event.origin.empty()) text += "; it began as " + printable(event.origin);
  return text;
}

std::string advice_on(const Trouble& trouble, const History& history) {
  const Event& event = trouble.event;
  if (trouble.grade == Grade::recurring) {
    return "this keeps coming back, so it is taken for part of the run and not reported again";
  }
  if (event.signal == weights_name) {
    if (event.action == Action::rollback) return "if it comes back, check the rate and precision";
    return "check the learning rate and the precision, and start again from a checkpoint";
  }
  if (trouble.grade == Grade::ruin && event.action != Action::rollback) {
    return advice_on_ruin(event, history);
  }
  if (event.kind == EventKind::level_shift) return advice_on_level(trouble, history);
  if (event.kind == EventKind::drift) {
    if (event.signal != loss_name && event.action == Action::observe) return {};
    return "if that is not planned and goes on, lower the learning rate";
  }
  if (event.action == Action::observe) return {};
  if (trouble.grade == Grade::unusual && !trouble.lenient_option.empty()) {
    return fmt::format("if the batch is sound, {} lets such values pass", trouble.lenient_option);
  }
  return "check the data of this batch";
}

std::string advice_on_giving_up(const Event& event) {
  return fmt::format(
      "a restart would stop here too, so check the data, the code and the learning rate, since one "
      "bad update can spoil all batches after it{}{}",
      std::isfinite(event.value) ? "; " : "", std::isfinite(event.value) ? if_planned : "");
}

std::string advice_to_include(std::span<const BatchRange> ranges) {
  if (ranges.empty()) return {};
  std::string text = "; once that is mended, `spikeguard include RUN";
  for (const BatchRange range : ranges) text += fmt::format(" {}-{}", range.first, range.last);
  return text + "` takes the batches back";
}

std::string what_is_done(Action action, bool watched) {
  // In the order of Action.
  constexpr auto done = std::to_array<std::pair<const char*, const char*>>(
      {{"it is only reported", "it is only reported"},
       {"the gradient is scaled down to the limit", "the gradient would be scaled down"},
       {"those elements are set to 0", "those elements would be set to 0"},
       {"the batch is skipped", "the batch would be skipped"},
       {"the run rolls back", "the run would roll back"},
       {"the guard raises", "the guard would raise"}});
  const auto [is, would] = done.at(static_cast<std::size_t>(action));
  return watched && action != Action::observe ? fmt::format("without watch, {}", would) : is;
}

std::string describe(const Event& event) {
  return fmt::format("{}; {}{}.", event_and_place(event), what_became_of(event, false),
                     advice_of(event));
}

std::string describe(const Verdict& verdict, bool watched) {
  const Event& cause = detail::deciding_event(verdict);
  // A gradient that was mended matters less to the user than the loss that came with it.
  const Event& first = verdict.applied ? verdict.events.front() : cause;
  std::string text = event_and_place(first);
  for (const Event& event : verdict.events) {
    if (&event == &first) continue;
    text += "; also, " + what_happened(event);
    if (event.kind == EventKind::non_finite && !event.parameters.empty()) {
      text += ", first in " + printable(event.parameters);
    }
    if (event.transient && !cause.transient) text += " in a first attempt only";
  }
  if (!verdict.reason.empty()) text += "; " + verdict.reason;
  if (verdict.rollback && verdict.action == Action::raise) {
    return text + fmt::format("; the run stops with its best state, that of batch {}.",
                              verdict.rollback->to_batch);
  }
  text += "; " + (verdict.rollback && !watched ? describe_rollback(*verdict.rollback)
                                               : what_became_of(cause, watched));
  // Advice on what the guard did is of no use where it did nothing.
  return text + (watched && cause.action == Action::raise ? "" : advice_of(cause)) + ".";
}

Event with_its_reason(Event event, const Verdict& verdict) {
  event.cause = verdict.cause;
  if (event.action != verdict.action) return event;
  std::vector<std::string> parts{verdict.reason, event.remedy};
  if (verdict.rollback && verdict.action == Action::rollback)
    parts.insert(parts.begin() + 1, describe_rollback(*verdict.rollback));
  std::erase(parts, "");
  event.remedy = fmt::format("{}", fmt::join(parts, "; "));
  return event;
}

std::string describe_cap(std::optional<double> cap) {
  return cap ? fmt::format("the learning rate is capped at {:.3g}", *cap)
             : "the learning rate has no cap";
}

std::string name_samples(const RecoveryLine& line, std::size_t most) {
  std::string text;
  for (std::size_t i = 0; i < line.samples.size(); ++i) {
    if (i == most) return fmt::format("{} and {} more", text, line.samples.size() - most);
    const DroppedSample& sample = line.samples[i];
    text += i == 0 ? "" : ", ";
    if (sample.index) {
      text += fmt::format("sample {}", *sample.index);
      continue;
    }
    text += fmt::format("the sample at place {}", sample.place);
    if (sample.micro_batch > 0) text += fmt::format(" of micro-batch {}", sample.micro_batch);
    if (line.rank_count > 1) text += fmt::format(" on rank {}", sample.rank);
  }
  return text;
}

std::string describe_dropping(const RecoveryLine& line, std::int64_t batches) {
  const double loss = line.samples.front().loss;
  return fmt::format(
      "batch {}: {} {} broken, with a loss of {:.4g}; the rest of the batch is trained on{}.",
      line.batch, name_samples(line, 4), line.samples.size() == 1 ? "is" : "are",
      std::isnan(loss) ? NAN : loss,
      batches == 1
          ? ""
          : fmt::format(
                "; {} batches have lost samples so far, and `spikeguard inspect` lists them",
                batches));
}

std::string describe_giving_up(std::string_view why, std::string_view why_not,
                               std::span<const RecoveryLine* const> returns,
                               std::string_view layer) {
  constexpr std::size_t most_named = 8;
  std::string text = fmt::format("{}, and {}, so it is the recipe", why, why_not);
  if (returns.size() > most_named) returns = returns.last(most_named);
  for (const RecoveryLine* line : returns) {
    text +=
        fmt::format("{} from batch {} to {} with {}",
                    line == returns.front() ? "; tried: back" : ",", line->event.batch, line->batch,
                    line->cap ? fmt::format("a cap of {:.3g}", *line->cap) : "no cap");
  }
  if (!layer.empty()) text += fmt::format("; {} moved first", printable(layer));
  return text;
}

std::string describe(const RecoverySummary& summary) {
  std::string text = fmt::format(
      "recovery: returns {}, dropped samples {}; it took {:.0f} of a budget of {:.0f} passes, "
      "{:.0f} for experiments and {:.0f} for batches taken back",
      summary.returns, summary.dropped_samples, summary.experiments + summary.redone,
      summary.budget, summary.experiments, summary.redone);
  if (summary.cap) text += "; " + describe_cap(summary.cap);
  return text;
}

TrainingSpikeException::TrainingSpikeException(Verdict verdict)
    : Error(verdict.events.empty() ? verdict.reason : describe(verdict, false)),
      verdict_(std::make_shared<Verdict>(std::move(verdict))) {}

std::string excluded_in_short(const Event& event) {
  // A skip that a person wrote has no signal.
  if (event.signal.empty()) return "excluded";
  return fmt::format("excluded: {} {}", event.signal, to_string(event.kind));
}

std::string events_in_short(const Verdict& verdict, bool is_announced) {
  if (verdict.excluded) return "excluded";
  if (verdict.overflow) return std::string(overflow_in_short);
  std::vector<std::string> parts;
  if (is_announced) parts.emplace_back(announced_in_short);
  if (verdict.dropped_samples > 0)
    parts.push_back(fmt::format("dropped samples: {}", verdict.dropped_samples));
  for (const Event& event : verdict.events) {
    if (is_dropped(event)) return "dropped by the program: skip";
    parts.push_back(fmt::format("{} {}: {}", event.signal, to_string(event.kind),
                                event.transient ? transient_in_short : to_string(event.action)));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

ShortEvents parse_short_events(std::string_view text) {
  ShortEvents found;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find("; "));
    text.remove_prefix(std::min(text.size(), part.size() + 2));
    found.is_overflow = found.is_overflow || part == overflow_in_short;
    found.is_announced = found.is_announced || part == announced_in_short;
    const std::size_t colon = part.rfind(": ");
    const std::size_t blank = part.substr(0, colon).rfind(' ');
    if (colon == std::string_view::npos || blank == std::string_view::npos) continue;
    const std::string_view done = part.substr(colon + 2);
    try {
      found.events.push_back(
          {.kind = parse_event_kind(part.substr(blank + 1, colon - blank - 1)),
           .signal = std::string(part.substr(0, blank)),
           .action = done == transient_in_short ? Action::observe : parse_action(done),
           .transient = done == transient_in_short});
    } catch (const InputError&) {
      // Such as "dropped samples: 2".
      continue;
    }
  }
  return found;
}

}  // namespace spikeguard
