// The report: its story, its tables and the page around them. The scripts in page/ are built in
// with this, so the layout of their data has no version.

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "analysis/logged_run.hpp"
#include "report/run_data.hpp"
#include "spikeguard/detail/text.hpp"

// From assets.cpp, each as text that ends in a zero byte.
extern "C" {
extern const char spikeguard_page_html[];
extern const char spikeguard_page_style[];
extern const char spikeguard_page_scripts[];
// Empty where the build found no plotly.
extern const char spikeguard_page_plotly[];
}

namespace spikeguard::analysis {
namespace {

Json story_data(const Story& story, bool can_zoom) {
  Json episodes = Json::array();
  for (const Episode& episode : story.main_episodes()) {
    episodes.push_back(
        {{"text", episode.text()}, {"cause", episode.cause ? to_string(*episode.cause) : ""}});
    if (!can_zoom) continue;
    episodes.back().update({{"first", episode.batches.first}, {"last", episode.batches.last}});
  }
  return {{"opening", story.opening},
          {"episodes", std::move(episodes)},
          {"closing", story.closing},
          {"next_steps", next_steps_json(story)}};
}

Json exclusion_data(const Exclusions& exclusions) {
  Json ranges = Json::array();
  for (std::size_t i = 0; i < exclusions.lines().size(); ++i) {
    const std::string reason = excerpt(exclusion_reason(exclusions.lines()[i]), 120);
    for (const BatchRange range : exclusions.ranges_of(i)) {
      ranges.push_back({{"first", range.first},
                        {"last", range.last},
                        {"text", fmt::format("excluded {}: {}", name_range(range), reason)}});
    }
  }
  return {{"ranges", std::move(ranges)},
          {"summary", exclusion_summary(exclusions)},
          {"table", table_data(exclusion_table(exclusions))},
          {"samples", table_data(sample_table(exclusions))},
          {"samples_csv", samples_csv(exclusions)},
          {"culprits", recurrence_sentences(exclusions)},
          {"ranks", table_data(rank_table(exclusions))}};
}

Json tuning_data(const Tuning& tuning) {
  Json data = tuning_json(tuning);
  for (std::size_t i = 0; i < tuning.signals.size(); ++i) {
    data["signals"][i]["signal"] = printable(tuning.signals[i].signal);
    data["signals"][i]["summary"] = choice_summary(tuning.signals[i]);
    data["signals"][i]["table"] = table_data(trade_off_table(tuning.signals[i]));
  }
  data["verdict"] = tuning_verdict(tuning);
  return data;
}

// A log that cannot be tuned on is still worth drawing.
Json trade_off_data(const Series& series, TuneRequest request) {
  constexpr std::size_t long_log = 200'000;
  if (series.rows() > long_log) request.windows = {request.options.loss.detector.window};
  try {
    Tuning tuning = tune({&series, 1}, request);
    if (series.rows() > long_log) {
      tuning.warnings.emplace_back(
          "The log is long, so only thresholds were compared. `spikeguard tune` also compares "
          "windows.");
    }
    return tuning_data(tuning);
  } catch (const NothingToTune& error) {
    return {{"signals", Json::array()},
            {"warnings", Json::array({fmt::format("There is none: {}.", error.what())})}};
  }
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  out.reserve(text.size());
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  out.append(text);
  return out;
}

std::string plotting_library(const std::optional<std::string>& file) {
  if (!file && spikeguard_page_plotly[0] == '\0') {
    throw InputError(
        "this spikeguard was built without plotly. Run `pip install plotly` and build again, or "
        "give that package's package_data/plotly.min.js to --plotly");
  }
  if (!file) return spikeguard_page_plotly;
  std::string text = read_text_file(*file);
  if (text.find("Plotly") == std::string::npos) {
    throw InputError("--plotly " + *file + " is not plotly.min.js");
  }
  return text;
}

std::string as_flags(const logs::ReadOptions& read) {
  std::string flags;
  const auto add = [&](std::string_view flag, const std::string& value) {
    if (!value.empty()) flags += fmt::format(" --{} {}", flag, shell_word(value));
  };
  add("loss", read.loss);
  add("grad-norm", read.grad_norm);
  add("step", read.step);
  add("pattern", read.pattern);
  add("format", read.format);
  for (const std::string& signal : read.signals) add("signal", signal);
  for (const std::string& condition : read.where) add("where", condition);
  return flags;
}

std::string report_page(const Json& data, std::string_view plotly) {
  // Without a "<", no name from a log can end the script element that holds it.
  const std::string json = replace_all(dump_json(data), "<", "\\u003c");
  const std::string library = replace_all(plotly, "</script", "<\\/script");
  const std::pair<std::string_view, std::string_view> parts[] = {
      {"{{style}}", spikeguard_page_style},
      {"{{data}}", json},
      {"{{plotly}}", library},
      {"{{scripts}}", spikeguard_page_scripts}};

  std::string page;
  std::string_view rest = spikeguard_page_html;
  for (const auto& [mark, content] : parts) {
    const std::size_t at = rest.find(mark);
    page.append(rest.substr(0, at)).append(content);
    rest.remove_prefix(at + mark.size());
  }
  page.append(rest);
  return page;
}

}  // namespace

Report report_log(const std::string& path, const logs::ReadOptions& read,
                  const OptionsOf& options_of, const ReportRequest& request) {
  const std::string library = plotting_library(request.plotly);
  LoggedRun run(path, read);
  const GuardOptions options = options_of(run);
  std::optional<Exclusions> exclusions;
  if (run.series().own) exclusions = run.series().own->exclusions();
  if (request.excluded) exclusions = read_record(*request.excluded, read.on_note).exclusions;
  run.read_all();

  const Series& series = run.series();
  const Replay replayed = replay(series, options, true);
  Story story = series.own ? story_of_run(series) : story_of_log(series, replayed, as_flags(read));
  Json data = run_data(series, replayed);
  data["story"] = story_data(story, data["restarts"].empty());
  data["caveats"] = run.caveats();
  if (exclusions) data["exclusions"] = exclusion_data(*exclusions);
  if (!request.no_tuning) {
    TuneRequest tuning{.options = options,
                       .max_alarms = request.max_alarms,
                       .ranks = run.ranks(),
                       .progress = request.progress};
    if (exclusions) add_excluded_as_bad(*exclusions, 0, tuning);
    data["tuning"] = trade_off_data(kept_series(std::move(run).series()), tuning);
  }
  return {report_page(data, library), std::move(story), data["summary"].get<std::string>()};
}

}  // namespace spikeguard::analysis
