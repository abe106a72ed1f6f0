// A run's decisions and events, grouped and put into words. returns.cpp has those that sent it
// back.

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "story/parts.hpp"

namespace spikeguard::analysis {
namespace {

using Kind = RecoveryLine::Kind;
// Places in the record.
using Lines = std::vector<std::size_t>;

BatchRange span_of(const BatchSet& batches) {
  const std::vector<BatchRange> ranges = batches.ranges();
  return {ranges.front().first, ranges.back().last};
}

// The guard drops only what is absurd under older weights too, and a person may know better.
bool is_far_out(const Event& event) {
  return event.signal == loss_name && event.expected > 0 && event.value > 100 * event.expected;
}

class Teller {
 public:
  Teller(const Series& series, const Histories& histories)
      : series_(series), histories_(histories), run_(*series.own), record_(run_.exclusions()) {}

  std::vector<Episode> tell();

 private:
  const RecoveryLine* recovery_at(std::size_t line) const {
    return std::get_if<RecoveryLine>(&record_.lines()[line]);
  }
  void tell_of_the_record();
  void tell_of_the_log();
  void tell_of_giving_up();
  Episode of_skips(const Lines& lines, const RecoveryLine* finding) const;
  Episode of_findings(const Lines& lines) const;
  Episode of_samples(const Lines& lines) const;
  Episode of_a_person(const Lines& lines) const;
  std::optional<std::size_t> row_of(std::int64_t batch) const;
  bool was_clipped(std::int64_t batch) const;

  const Series& series_;
  const Histories& histories_;
  const OwnRun& run_;
  const Exclusions& record_;
  std::vector<Episode> episodes_;
  // The batches whose events an episode has told of.
  BatchSet told_;
};

std::optional<std::size_t> Teller::row_of(std::int64_t batch) const {
  const auto row = std::ranges::lower_bound(histories_.kept, batch, {},
                                            [&](std::size_t each) { return series_.steps[each]; });
  if (row == histories_.kept.end() || series_.steps[*row] != batch) return std::nullopt;
  return *row;
}

bool Teller::was_clipped(std::int64_t batch) const {
  const auto row = row_of(batch);
  const auto note = row ? run_.notes.find(*row) : run_.notes.end();
  return note != run_.notes.end() &&
         std::ranges::count(note->second.events, Action::clip, &Event::action) > 0;
}

Episode Teller::of_skips(const Lines& lines, const RecoveryLine* finding) const {
  BatchSet batches;
  for (const std::size_t line : lines) batches.insert(range_of(record_.lines()[line]));
  const Event& first = std::get<SkipLine>(record_.lines()[lines.front()]).event;
  const std::uint64_t count = count_batches(batches.ranges());
  const char* them = count == 1 ? "the batch" : "those batches";
  Episode episode{.batches = span_of(batches),
                  .what = first_and_others(run_, first, batches),
                  .done = first.action == Action::raise
                              ? fmt::format("The guard excluded {} and stopped the run, as its "
                                            "options ask, so that a restart goes on without {}.",
                                            them, count == 1 ? "it" : "them")
                              : fmt::format("The guard skipped {}.", them),
                  .cost = {.steps = count, .batches = count}};
  if (first.signal.empty()) {
    episode.what = fmt::format("The program or a person skipped {}.", name_batches(batches));
    episode.evidence =
        first.remedy.empty() ? "" : "The reason: " + excerpt(first.remedy, 200) + ".";
    episode.done.clear();
  } else if (finding != nullptr) {
    episode.cause = finding->cause;
    episode.evidence = fmt::format("The cause was {}: {}.", cause_in_words(*finding->cause),
                                   printable(finding->note));
  } else if (first.kind != EventKind::non_finite) {
    episode.evidence = "No experiment has shown the cause, so the data may be bad or only hard.";
  }
  return episode;
}

Episode Teller::of_findings(const Lines& lines) const {
  BatchSet batches;
  BatchSet clipped;
  BatchSet far_out;
  for (const std::size_t line : lines) {
    const RecoveryLine& each = *recovery_at(line);
    const BatchRange batch{each.batch, each.batch};
    batches.insert(batch);
    if (was_clipped(each.batch)) clipped.insert(batch);
    if (each.cause == Cause::data && is_far_out(each.event)) far_out.insert(batch);
  }
  const RecoveryLine& first = *recovery_at(lines.front());
  const auto row = row_of(first.batch);
  const bool is_transient = first.event.transient;
  const std::string why = is_transient ? "the same batch on the same weights gave another result"
                                       : printable(first.note.substr(0, first.note.find(", so ")));
  Episode episode{
      .batches = span_of(batches),
      .cause = first.cause,
      .what = first_and_others(run_, first.event, batches),
      .evidence = joined({fmt::format("The cause was {}{}{}.", cause_in_words(*first.cause),
                                      why.empty() ? "" : ": ", why),
                          is_transient || !row ? "" : probe_in(series_, *row, "an earlier batch")}),
      .done = is_transient                  ? "The guard trained on the result that repeated."
              : first.cause == Cause::state ? "The guard trained on, to see if that would last."
                                            : "The guard trained on it."};
  if (!far_out.empty()) {
    episode.evidence += fmt::format(
        " That clears the model, but a loss so far out may still come from a broken sample, so "
        "look at the data of {}.",
        name_batches(far_out));
  }
  if (!clipped.empty()) {
    episode.done += fmt::format(" At {}, it first scaled the gradient down to its limit.",
                                name_batches(clipped));
  }
  return episode;
}

Episode Teller::of_samples(const Lines& lines) const {
  Episode episode{.cause = Cause::samples};
  BatchSet batches;
  std::uint64_t with_an_index = 0;
  for (const std::size_t line : lines) {
    const RecoveryLine& each = *recovery_at(line);
    batches.insert({each.batch, each.batch});
    episode.cost.samples += each.samples.size();
    with_an_index += std::ranges::count_if(
        each.samples, [](const DroppedSample& sample) { return sample.index.has_value(); });
  }
  const std::vector<BatchRange> indices = dropped_ranges(record_);
  const RecoveryLine& first = *recovery_at(lines.front());
  episode.batches = span_of(batches);
  const bool is_alone = episode.cost.samples == 1;
  episode.what = sentence(name_batches(batches) +
                          (is_alone ? " held a broken sample" : " held broken samples"));
  if (!indices.empty()) {
    const bool is_one = count_batches(indices) == 1;
    episode.what +=
        fmt::format(" In the loader's dataset, {} {}.",
                    is_one ? "that is sample" : "those are samples", name_ranges(indices));
  }
  if (is_alone) {
    episode.evidence =
        fmt::format("Tried anew, {} showed the trouble again. Its loss was {}.",
                    name_samples(first, 1), short_number(first.samples.front().loss));
    episode.done = "The guard dropped it and trained on the rest of the batch.";
    return episode;
  }
  episode.evidence = fmt::format(
      "Each showed the trouble again when it was tried anew. The first was {} in batch {}, with a "
      "loss of {}.",
      name_samples(first, 1), first.batch, short_number(first.samples.front().loss));
  episode.done = "The guard dropped them and trained on the rest of each batch.";
  if (with_an_index > count_batches(indices)) {
    episode.done += " A sample counts again each time that it was met.";
  }
  return episode;
}

Episode Teller::of_a_person(const Lines& lines) const {
  const ExclusionLine& first = record_.lines()[lines.front()];
  const bool includes = std::holds_alternative<IncludeLine>(first);
  BatchSet batches;
  for (const std::size_t line : lines) {
    if (includes) batches.insert(range_of(record_.lines()[line]));
    for (const BatchRange range : record_.ranges_of(line)) batches.insert(range);
  }
  const std::string note = exclusion_reason(first);
  return {
      .batches = span_of(batches),
      .what = fmt::format(
          "The record {} {}{}.", includes ? "takes back" : "also excludes", name_batches(batches),
          note == "by hand" ? ", by hand" : ", with the note \"" + excerpt(note, 80) + "\""),
      .cost = {.batches = includes ? 0 : count_batches(batches.ranges())}};
}

void Teller::tell_of_the_record() {
  // The type of line, then what makes two of that type alike.
  using Likeness = std::tuple<std::size_t, int, bool, std::string>;
  std::map<Likeness, Lines> groups;
  for (std::size_t i = 0; i < record_.lines().size(); ++i) {
    const ExclusionLine& line = record_.lines()[i];
    const RecoveryLine* found = recovery_at(i);
    const bool is_of_hardware = found != nullptr && found->cause == Cause::hardware;
    // Going back undoes what a fault of the hardware did, and not the fault.
    if (run_.is_of_another_run[i] || (record_.is_superseded(i) && !is_of_hardware)) continue;
    if (const auto* skip = std::get_if<SkipLine>(&line)) {
      const Event& event = skip->event;
      const RecoveryLine* finding = record_.recovery_at(Kind::finding, event.batch);
      const int cause =
          finding != nullptr && finding->cause ? static_cast<int>(*finding->cause) : -1;
      groups[{line.index(), cause, event.kind == EventKind::non_finite,
              event.signal + std::string(to_string(event.action))}]
          .push_back(i);
      told_.insert(range_of(line));
    } else if (found != nullptr && found->kind == Kind::samples) {
      groups[{line.index(), -1, false, ""}].push_back(i);
    } else if (found != nullptr && found->kind == Kind::finding && found->cause) {
      told_.insert({found->batch, found->batch});
      if (record_.skip_at(found->batch) != nullptr) continue;
      groups[{line.index(), static_cast<int>(*found->cause), false,
              is_of_hardware ? found->event.host : ""}]
          .push_back(i);
    } else if (found == nullptr && !std::holds_alternative<RollbackLine>(line)) {
      const RecoveryLine* before = i > 0 ? recovery_at(i - 1) : nullptr;
      const bool is_of_a_return = before != nullptr && before->in_place;
      if (!is_of_a_return) groups[{line.index(), 0, false, ""}].push_back(i);
    }
  }
  for (const auto& [likeness, lines] : groups) {
    const ExclusionLine& first = record_.lines()[lines.front()];
    if (const auto* skip = std::get_if<SkipLine>(&first)) {
      const bool has_cause = std::get<1>(likeness) >= 0;
      episodes_.push_back(of_skips(
          lines, has_cause ? record_.recovery_at(Kind::finding, skip->event.batch) : nullptr));
    } else if (const RecoveryLine* found = recovery_at(lines.front())) {
      episodes_.push_back(found->kind == Kind::samples ? of_samples(lines) : of_findings(lines));
    } else {
      episodes_.push_back(of_a_person(lines));
    }
  }
}

// What changed no batch's fate has no line.
void Teller::tell_of_the_log() {
  constexpr auto kinds = std::to_array<std::string_view>(
      {"spiked", "was not finite", "drifted", "moved to a new level"});
  using Troubles = std::map<std::pair<std::string, EventKind>, BatchSet>;
  std::map<std::pair<bool, Action>, Troubles> groups;
  for (const auto& [row, note] : run_.notes) {
    const std::int64_t batch = series_.steps[row];
    if (note.events.empty() || told_.range_around(batch) ||
        !std::ranges::binary_search(histories_.kept, row)) {
      continue;
    }
    const Event& event = *std::ranges::max_element(note.events, {}, &Event::action);
    if (event.action >= Action::skip) continue;
    groups[{event.transient, event.action}][{event.signal, event.kind}].insert({batch, batch});
  }
  for (const auto& [outcome, troubles] : groups) {
    const auto [is_transient, action] = outcome;
    Episode episode{.batches = {max_batch, 0}, .done = "The guard reported that, and trained on."};
    for (const auto& [trouble, batches] : troubles) {
      const BatchRange span = span_of(batches);
      episode.batches = {std::min(episode.batches.first, span.first),
                         std::max(episode.batches.last, span.last)};
      episode.what +=
          fmt::format("{} {}, {} {}", episode.what.empty() ? "At" : "; at", name_batches(batches),
                      trouble.first == weights_name ? "the model" : printable(trouble.first),
                      kinds.at(static_cast<std::size_t>(trouble.second)));
    }
    episode.what += '.';
    if (action == Action::clip) episode.done = "The guard scaled the gradient down to its limit.";
    if (action == Action::zero) episode.done = "The guard set those elements to 0.";
    if (is_transient) {
      episode.cause = Cause::hardware;
      episode.evidence =
          "That did not come back when the batch was run again, which points at the hardware or a "
          "race.";
      episode.done = "The guard trained on the second attempt.";
    }
    episodes_.push_back(std::move(episode));
  }
}

// Giving up has a line only under `recover`.
void Teller::tell_of_giving_up() {
  if (!run_.status || run_.status->ending != RunStatus::Ending::raised || series_.rows() == 0)
    return;
  const std::int64_t batch = series_.steps.back();
  const bool has_gone_back = !run_.returns.empty() && run_.returns.back().row + 1 == series_.rows();
  if (has_gone_back || record_.skip_at(batch) != nullptr) return;
  episodes_.push_back(
      {.batches = {batch, batch},
       .what = "The guard gave up with this error: " + excerpt(run_.status->message, 1000)});
}

std::vector<Episode> Teller::tell() {
  episodes_ = episodes_of_returns(series_);
  tell_of_the_record();
  for (Episode& episode : episodes_) {
    const Cost& cost = episode.cost;
    if (!cost.is_nothing()) {
      episode.cost_in_words = fmt::format("That cost {}.", name_cost(cost, run_.record.order));
    } else if (!episode.done.empty()) {
      episode.cost_in_words = "Nothing was lost.";
    }
  }
  tell_of_the_log();
  std::ranges::stable_sort(episodes_, {}, [](const Episode& each) {
    return each.noticed_at.value_or(each.batches.first);
  });
  tell_of_giving_up();
  return std::move(episodes_);
}

}  // namespace

std::string_view cause_in_words(Cause cause) {
  constexpr auto words = std::to_array<std::string_view>(
      {"the hardware, or a race", "broken samples", "data that is hard but real",
       "the model's state", "the recipe, such as the model, the loss or the schedule"});
  return words.at(static_cast<std::size_t>(cause));
}

std::string first_and_others(const OwnRun& run, Event first, BatchSet batches) {
  if (run.status && run.status->ranks == 1) {
    first.ranks.clear();
    first.host.clear();
  }
  std::string text = fmt::format("At batch {}, {}.", first.batch, describe_trouble(first));
  batches.erase({first.batch, first.batch});
  if (batches.empty()) return text;
  return fmt::format("{} The like happened at {}.", text, name_batches(batches));
}

std::string probe_in(const Series& series, std::size_t row, std::string_view data) {
  const OwnRun& run = *series.own;
  if (!std::isfinite(run[Aside::older_probe][row])) return {};
  return fmt::format(
      "In the probe at batch {}, {} gave a loss of {} under the present weights and {} under older "
      "ones.",
      series.steps[row], data, short_number(run[Aside::probe][row]),
      short_number(run[Aside::older_probe][row]));
}

std::vector<Episode> episodes_of_run(const Series& series, const Histories& histories) {
  return Teller(series, histories).tell();
}

}  // namespace spikeguard::analysis
