// The times that a run went back, grouped by trouble and put into words.

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"
#include "story/parts.hpp"

namespace spikeguard::analysis {
namespace {

using Kind = RecoveryLine::Kind;

std::string what_a_return_did(const OwnRun& run, const Return& back, Cost& cost) {
  const Exclusions& record = run.exclusions();
  const RecoveryLine* line = run.recovery_of(back);
  const std::int64_t from = run.trouble_of(back).batch;
  const bool is_in_place = run.is_in_place(back);
  cost.steps += 1 + (is_in_place ? count_batches(line->in_place->trained)
                                 : std::max<std::int64_t>(from - back.to_batch, 0));
  std::string text = fmt::format("from batch {} to {}batch {}", from,
                                 is_in_place ? "the weights of " : "", back.to_batch);
  if (line == nullptr) {
    cost.batches += count_batches(record.ranges_of(back.line));
    BatchSet excluded;
    excluded.insert(range_of(record.lines()[back.line]));
    return fmt::format("{}, and excluded {}", text, name_batches(excluded));
  }
  if (is_in_place && back.line + 1 < record.lines().size()) {
    cost.batches += count_batches(record.ranges_of(back.line + 1));
  }
  if (line->cause == Cause::recipe) return text + ", its best state, where it gave up";
  return line->cap ? fmt::format("{}, with the learning rate capped at {:.3g}", text, *line->cap)
                   : text;
}

std::string later_caps(const OwnRun& run, std::size_t from, std::size_t end) {
  const RecoveryLine* last = nullptr;
  for (std::size_t i = from; i < end; ++i) {
    const auto* line = std::get_if<RecoveryLine>(&run.exclusions().lines()[i]);
    if (line != nullptr && line->kind == Kind::cap && !run.is_of_another_run[i]) last = line;
  }
  if (last == nullptr) return {};
  return fmt::format("At batch {} it {}, because {}.", last->batch,
                     last->cap ? fmt::format("moved the cap to {:.3g}", *last->cap)
                               : std::string("removed the cap"),
                     printable(last->note));
}

Episode episode_of_attempts(const Series& series, const std::vector<Return>& attempts,
                            std::size_t next_return_line) {
  const OwnRun& run = *series.own;
  const Exclusions& record = run.exclusions();
  constexpr std::size_t most_named = 4;
  const Event* event = event_of(record.lines()[attempts.front().line]);
  const RecoveryLine* first = run.recovery_of(attempts.front());
  const RecoveryLine* last = run.recovery_of(attempts.back());
  Episode episode{.batches = {max_batch, 0}, .cause = last != nullptr ? last->cause : std::nullopt};
  std::string done;
  for (std::size_t i = 0; i < attempts.size(); ++i) {
    const std::string text = what_a_return_did(run, attempts[i], episode.cost);
    const Event* each = event_of(record.lines()[attempts[i].line]);
    episode.batches = {
        std::min(episode.batches.first, attempts[i].to_batch),
        std::max({episode.batches.last, attempts[i].to_batch, each != nullptr ? each->batch : 0})};
    const bool is_last = i + 1 == attempts.size();
    if (i + 1 < most_named || is_last)
      done += (i == 0 ? "" : is_last ? "; and last " : "; ") + text;
  }
  if (event != nullptr) episode.noticed_at = event->batch;
  episode.what = event != nullptr ? first_and_others(run, *event, {}) : "The run was sent back.";
  episode.done =
      joined({attempts.size() == 1
                  ? fmt::format("The guard went back {}.", done)
                  : fmt::format("The trouble came back, so the guard went back {} times: {}.",
                                attempts.size(), done),
              later_caps(run, attempts.back().line, next_return_line)});
  if (first == nullptr) {
    episode.evidence =
        "Trouble that lasts may be damage to the weights, and going back is the test for that.";
    return episode;
  }
  // An earlier probe of the stretch answered another question.
  const auto logged = std::ranges::find(run.returns, attempts.front().line, &Return::line);
  episode.evidence = joined(
      {fmt::format("The cause was {}: {}.", cause_in_words(first->cause.value_or(Cause::state)),
                   first->note.empty() ? "the record does not say why" : printable(first->note)),
       logged == run.returns.end() ? "" : probe_in(series, logged->row, "the same data"),
       first->layer.empty() ? ""
                            : fmt::format("The parameter {} moved first.", printable(first->layer)),
       last != first && episode.cause == Cause::recipe
           ? fmt::format("No return mended it, which points at {}.", cause_in_words(Cause::recipe))
           : ""});
  return episode;
}

}  // namespace

// A return continues an episode if it is a further attempt at the same stretch.
std::vector<Episode> episodes_of_returns(const Series& series) {
  const OwnRun& run = *series.own;
  std::vector<Episode> episodes;
  std::vector<Return> attempts;
  const auto close_before = [&](std::size_t line) {
    if (attempts.empty()) return;
    episodes.push_back(episode_of_attempts(series, std::exchange(attempts, {}), line));
  };
  std::int64_t reach = 0;
  for (const Return& back : run.all_returns) {
    if (back.to_batch > reach + 1) close_before(back.line);
    attempts.push_back(back);
    reach = std::max(reach, run.trouble_of(back).batch);
  }
  close_before(run.exclusions().lines().size());
  return episodes;
}

}  // namespace spikeguard::analysis
