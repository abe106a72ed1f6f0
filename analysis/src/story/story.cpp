// How a run ended, and the story as a whole.

#include "analysis/story.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "story/parts.hpp"

namespace spikeguard::analysis {
namespace {

constexpr std::size_t most_episodes_told = 8;

std::optional<double> last_of(const std::vector<double>& column,
                              const std::vector<std::size_t>& rows) {
  const auto found = std::find_if(rows.rbegin(), rows.rend(),
                                  [&](std::size_t row) { return !std::isnan(column[row]); });
  return found == rows.rend() ? std::nullopt : std::optional(column[*found]);
}

std::string ending_of(const OwnRun& run) {
  using enum RunStatus::Ending;
  if (run.folder.empty()) return "unknown";
  const LockState lock = lock_state_of(run.folder);
  const RunStatus::Ending noted = run.status ? run.status->ending : none;
  // A program may still be clearing up after the guard has stopped it.
  if (lock == LockState::held && noted != raised) return "going";
  if (noted != none) return std::string(to_string(noted));
  return lock == LockState::abandoned ? "killed" : "unknown";
}

std::string ending_in_words(const Series& series, const Histories& histories,
                            const std::string& ending) {
  const OwnRun& run = *series.own;
  std::string steps;
  if (const auto last = last_of(run[Aside::step], histories.kept); last >= 0 && last < 0x1p62) {
    steps = " after " + counted(static_cast<std::uint64_t>(*last), "step");
  }
  if (run.status && run.status->ranks > 1) steps += fmt::format(" on {} ranks", run.status->ranks);
  const std::string error = run.status ? excerpt(run.status->message, 1000) : "";

  if (ending == "going")
    return fmt::format("The run is still going{}.", steps.empty() ? "" : "," + steps);
  if (ending == "finished") return fmt::format("The run finished{}.", steps);
  if (ending == "stopped") return fmt::format("The run was asked to stop, and did so{}.", steps);
  if (ending == "left") return fmt::format("The program ended the run{}.", steps);
  if (ending == "killed") {
    return fmt::format("The run broke off{}: its process was killed, or it crashed.", steps);
  }
  if (ending == "failed") {
    return fmt::format("The run ended with an error{}{}.", steps,
                       error.empty() ? "" : ": " + error);
  }
  if (ending == "raised") return fmt::format("The guard stopped the run{}.", steps);
  if (series.rows() == 0) return "There is no log here, so this is only what the record says.";
  return fmt::format("The run's log ends{}, and its folder does not say why.", steps);
}

std::string closing_of_run(const Series& series, const Story& story) {
  const OwnRun& run = *series.own;
  std::vector<std::string> sentences;
  if (std::ranges::count(run.is_of_another_run, true) > 0) {
    sentences.emplace_back(
        "The record also holds decisions of an earlier run in this folder, which no longer apply.");
  }
  if (story.episodes.empty() && (!run.status || run.status->enabled)) {
    sentences.emplace_back(series.rows() > 0 ? "The guard saw no event." : "It holds no decision.");
  }
  const auto has_a_cost = [](const Episode& each) { return !each.cost.is_nothing(); };
  if (std::ranges::count_if(story.episodes, has_a_cost) > 1) {
    sentences.push_back(
        fmt::format("All this together cost {}.", name_cost(story.cost, run.record.order)));
  }
  return joined(sentences);
}

std::string restarts_in_words(const Series& series) {
  if (series.restarts.empty()) return {};
  const std::size_t last = series.restarts.back();
  return fmt::format(
      "Its steps go backwards {}from {} to {}, so it holds a restart or more than one run.",
      series.restarts.size() > 1 ? counted(series.restarts.size(), "time") + ", last " : "",
      series.steps[last - 1], series.steps[last]);
}

Episode episode_of_replay(const Series& series, const Replay& replay, const Incident& incident) {
  constexpr auto would = std::to_array<std::string_view>(
      {"reported it and trained on", "scaled the gradient down", "set those elements to 0",
       "skipped", "rolled back", "stopped the run"});
  Event worst = replay.events[incident.worst].event;
  if (series.ranks() == 1) worst.ranks.clear();
  Episode episode{.batches = replay.steps_of(incident),
                  .what = fmt::format("At {} {}, {}.", series.unit(), worst.batch,
                                      describe_trouble(worst, series.unit()))};
  if (episode.batches.first != episode.batches.last) {
    episode.what += fmt::format(" Events came from {} {} to {}.", series.unit(),
                                episode.batches.first, episode.batches.last);
  }
  bool is_undecided = false;
  for (std::size_t i = incident.first; i <= incident.last; ++i) {
    const LoggedEvent& logged = replay.events[i];
    is_undecided = is_undecided || logged.is_undecided;
    const bool is_counted = i > incident.first && replay.events[i - 1].row == logged.row &&
                            replay.events[i - 1].event.action >= Action::skip;
    if (logged.event.action >= Action::skip && !is_counted) ++episode.cost.batches;
  }
  episode.cost.steps = episode.cost.batches;
  episode.done = fmt::format(
      "The guard would have {}{}.", would.at(static_cast<std::size_t>(incident.action)),
      incident.action == Action::skip ? " " + counted(episode.cost.batches, "batch", "batches")
                                      : "");
  if (is_undecided) {
    episode.done =
        "The guard would have experimented, and a log alone cannot tell what it would have found.";
  }
  return episode;
}

Json cost_json(const Cost& cost) {
  return {{"steps", cost.steps}, {"batches", cost.batches}, {"samples", cost.samples}};
}

void add_up_cost(Story& story) {
  for (const Episode& episode : story.episodes) {
    story.cost.steps += episode.cost.steps;
    story.cost.batches += episode.cost.batches;
    story.cost.samples += episode.cost.samples;
  }
}

}  // namespace

std::string sentence(std::string text) {
  text.front() = static_cast<char>(std::toupper(static_cast<unsigned char>(text.front())));
  return text + '.';
}

std::string joined(const std::vector<std::string>& sentences) {
  std::string text;
  for (const std::string& each : sentences)
    text += text.empty() || each.empty() ? each : " " + each;
  return text;
}

std::string name_batches(const BatchSet& batches) {
  const std::vector<BatchRange> ranges = batches.ranges();
  const std::uint64_t count = count_batches(ranges);
  return fmt::format(
      "{} {}{}", count == 1 ? "batch" : "batches", name_ranges(ranges),
      ranges.size() > most_named_ranges ? fmt::format(" ({} in all)", with_commas(count)) : "");
}

std::string name_cost(const Cost& cost, const DataOrder& order) {
  std::string samples;
  if (cost.batches > 0) {
    samples = order.global_batch_size > 0
                  ? fmt::format("{} of {}", counted(cost.batches, "batch", "batches"),
                                counted(*order.global_batch_size, "sample"))
                  : "the samples of " + counted(cost.batches, "batch", "batches");
  }
  if (cost.samples > 0) {
    samples += (samples.empty() ? "" : " and ") + counted(cost.samples, "single sample");
  }
  return fmt::format("{}{} {}", cost.steps > 0 ? counted(cost.steps, "step") : "no steps",
                     cost.batches > 0 && cost.samples > 0 ? "," : " and",
                     samples.empty() ? "no samples" : samples);
}

double scheduled_peak(const OwnRun& run) {
  double peak = 0;
  for (const Aside column : {Aside::rate, Aside::scheduled_rate}) {
    for (const double rate : run[column]) peak = std::fmax(peak, rate);
  }
  return peak;
}

std::string Episode::text() const { return joined({what, evidence, done, cost_in_words}); }

std::vector<Episode> Story::main_episodes() const {
  if (episodes.size() <= most_episodes_told) return episodes;
  std::vector<std::size_t> places(episodes.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, std::greater{}, [&](std::size_t place) {
    const Episode& each = episodes[place];
    return std::tuple(each.cause == Cause::recipe, each.cause.has_value(),
                      each.cost.steps + each.cost.batches);
  });
  places.resize(most_episodes_told - 1);
  std::ranges::sort(places);
  std::vector<Episode> told;
  told.reserve(most_episodes_told);
  for (const std::size_t place : places) told.push_back(episodes[place]);
  told.push_back({.batches = {episodes.front().batches.first, episodes.back().batches.last},
                  .what = fmt::format("There are {} more incidents, which cost less.",
                                      with_commas(episodes.size() - places.size()))});
  return told;
}

Story story_of_run(const Series& series) {
  const OwnRun& run = *series.own;
  const Histories histories = histories_of(series);
  const LossCourse course = course_of_loss(series, histories.kept);
  const auto validation = last_of(run[Aside::validation], histories.kept);
  Story story{.ending = ending_of(run), .episodes = episodes_of_run(series, histories)};
  story.opening = joined(
      {ending_in_words(series, histories, story.ending), course.text,
       validation ? fmt::format("The last validation loss was {}.", short_number(*validation)) : "",
       run.acted()           ? ""
       : run.status->enabled ? "The guard only watched, and changed nothing."
                             : "The guard was switched off."});
  add_up_cost(story);
  story.cost.batches = count_batches(run.exclusions().ranges());
  story.closing = closing_of_run(series, story);
  story.next_steps = next_steps_of_run(series, story, course);
  return story;
}

Story story_of_log(const Series& series, const Replay& replay, std::string_view read_flags) {
  const LossCourse course = course_of_loss(series, histories_of(series).kept);
  Story story{
      .ending = "unknown",
      .opening = joined({fmt::format("The log ends at {} {}.", series.unit(), series.steps.back()),
                         course.text, restarts_in_words(series)})};
  for (const Incident& incident : replay.incidents) {
    story.episodes.push_back(episode_of_replay(series, replay, incident));
  }
  add_up_cost(story);
  story.closing =
      story.episodes.empty()
          ? "The guard would have seen no event."
          : "A log alone cannot tell the causes. In a live run with the option recover, "
            "the guard finds them by experiment.";
  story.next_steps = next_steps_of_log(series, story, course, read_flags);
  return story;
}

Json next_steps_json(const Story& story) {
  Json next_steps = Json::array();
  for (const auto& [why, command] : story.next_steps) {
    next_steps.push_back({{"why", why}, {"command", command.empty() ? Json() : Json(command)}});
  }
  return next_steps;
}

Json story_json(const Story& story) {
  Json incidents = Json::array();
  for (const Episode& episode : story.episodes) {
    incidents.push_back({{"first_batch", episode.batches.first},
                         {"last_batch", episode.batches.last},
                         {"cause", episode.cause ? Json(to_string(*episode.cause)) : Json()},
                         {"cost", cost_json(episode.cost)},
                         {"text", episode.text()}});
  }
  return {{"ending", story.ending},
          {"text", joined({story.opening, story.closing})},
          {"incidents", std::move(incidents)},
          {"cost", cost_json(story.cost)},
          {"next_steps", next_steps_json(story)}};
}

}  // namespace spikeguard::analysis
