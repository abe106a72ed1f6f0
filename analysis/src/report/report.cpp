// The report: the data that the scripts in page/ draw, and the page around it. They are built in
// together, so the layout of the data has no version.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include <fmt/format.h>
#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>

#include "analysis/exclusions.hpp"
#include "analysis/logged_run.hpp"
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

constexpr double not_logged = std::numeric_limits<double>::quiet_NaN();

std::string to_base64(std::span<const std::byte> bytes) {
  using namespace boost::archive::iterators;
  using Digits = base64_from_binary<transform_width<const char*, 6, 8>>;
  const auto* first = reinterpret_cast<const char*>(bytes.data());
  std::string text((bytes.size() + 2) / 3 * 4, '=');
  std::copy(Digits(first), Digits(first + bytes.size()), text.begin());
  return text;
}

bool fits_floats(std::span<const double> values, bool exact) {
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  double worst_error = 0;
  for (const double value : values) {
    if (!std::isfinite(value) || value == 0) continue;
    const double size = std::abs(value);
    if (size > std::numeric_limits<float>::max() || size < std::numeric_limits<float>::min()) {
      return false;
    }
    low = std::min(low, value);
    high = std::max(high, value);
    worst_error = std::max(worst_error, std::abs(static_cast<float>(value) - value));
  }
  return worst_error == 0 || (!exact && worst_error < 1e-5 * (high - low));
}

// Numbers as the bytes of a JavaScript typed array. They are single precision where that loses
// nothing, or, unless `exact`, nothing that a chart could show.
Json packed_column(std::span<const double> values, bool exact = false) {
  if (!fits_floats(values, exact)) {
    return {{"bytes", sizeof(double)}, {"base64", to_base64(std::as_bytes(values))}};
  }
  const std::vector<float> floats(values.begin(), values.end());
  return {{"bytes", sizeof(float)}, {"base64", to_base64(std::as_bytes(std::span(floats)))}};
}

// A row whose first cell is empty belongs to the one above it.
Json table_data(const Table& table) {
  Json columns = Json::array();
  for (const TableColumn& column : table.columns) {
    columns.push_back({{"title", column.title}, {"numeric", column.numeric}});
  }
  Json groups = Json::array();
  for (const Cells& cells : table.rows) {
    if (groups.empty() || !cells.front().empty()) groups.push_back({{"rows", Json::array()}});
    groups.back()["rows"].push_back(cells);
  }
  return {{"columns", std::move(columns)}, {"groups", std::move(groups)}};
}

Json incident_data(const Series& series, const Replay& replay) {
  Json data = table_data(event_table(series, replay, false));
  for (std::size_t i = 0; i < replay.incidents.size(); ++i) {
    Json& group = data["groups"][i];
    group["first_row"] = replay.events[replay.incidents[i].first].row;
    group["last_row"] = replay.events[replay.incidents[i].last].row;
  }
  return data;
}

Json column_data(const SignalSeries& signal, const Trace& trace) {
  std::vector<double> values;
  values.reserve(signal.values.size());
  for (const auto& value : signal.values) values.push_back(value.value_or(not_logged));
  Json columns = {{"value", packed_column(values)},
                  {"expected", packed_column(trace.expected)},
                  {"limit", packed_column(trace.limit)}};
  if (signal.ranks.size() < 2) return columns;

  std::vector<double> lowest(values.size(), not_logged);
  std::vector<double> highest = lowest;
  for (const Column& column : signal.ranks) {
    for (std::size_t row = 0; row < column.size(); ++row) {
      lowest[row] = std::fmin(lowest[row], column[row].value_or(not_logged));
      highest[row] = std::fmax(highest[row], column[row].value_or(not_logged));
    }
  }
  columns["lowest_rank"] = packed_column(lowest);
  columns["highest_rank"] = packed_column(highest);
  return columns;
}

Json event_data(const std::string& signal, const Replay& replay, bool with_ranks) {
  Json events = Json::array();
  for (const auto& [row, event, stop_reason] : replay.events) {
    if (event.signal != signal) continue;
    events.push_back({row, to_string(event.kind), to_string(event.action), json_number(event.value),
                      json_number(event.expected), json_number(event.limit),
                      with_ranks ? name_ranks(event.ranks) : ""});
  }
  return events;
}

Json run_data(const Series& series, const Replay& replay) {
  Json signals = Json::array();
  for (std::size_t i = 0; i < series.signals.size(); ++i) {
    const SignalSeries& signal = series.signals[i];
    const auto is_logged = [](const auto& value) { return value.has_value(); };
    if (signal.ranks.empty() && std::ranges::none_of(signal.values, is_logged)) continue;
    signals.push_back({{"name", signal.name},
                       {"columns", column_data(signal, replay.traces[i])},
                       {"events", event_data(signal.name, replay, series.ranks() > 1)}});
  }
  const std::vector<double> steps(series.steps.begin(), series.steps.end());
  return {{"name", series.name},
          {"summary", replay_summary(series, replay)},
          {"unit", series.unit()},
          {"steps", packed_column(steps, true)},
          {"restarts", series.restarts},
          {"signals", std::move(signals)},
          {"incidents", incident_data(series, replay)}};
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
  std::vector<std::string> sentences = recurrence_sentences(exclusions);
  sentences.insert(sentences.begin(), exclusion_summary(exclusions));
  return {{"ranges", std::move(ranges)},
          {"sentences", sentences},
          {"table", table_data(exclusion_table(exclusions))}};
}

Json tuning_data(const Tuning& tuning) {
  Json data = tuning_json(tuning);
  for (std::size_t i = 0; i < tuning.signals.size(); ++i) {
    data["signals"][i]["summary"] = choice_summary(tuning.signals[i]);
    data["signals"][i]["table"] = table_data(trade_off_table(tuning.signals[i]));
  }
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
  std::optional<Exclusions> exclusions = run.exclusions();
  if (request.excluded) exclusions = read_record(*request.excluded, read.on_note).exclusions;
  run.read_all();

  Json data = run_data(run.series(), replay(run.series(), options, true));
  data["gaps"] = run.gaps();
  if (exclusions) data["exclusions"] = exclusion_data(*exclusions);
  if (!request.no_tuning) {
    TuneRequest tuning{.options = options,
                       .max_alarms = request.max_alarms,
                       .ranks = run.ranks(),
                       .progress = request.progress};
    if (exclusions) add_excluded_as_bad(*exclusions, 0, tuning);
    data["tuning"] = trade_off_data(run.series(), tuning);
  }
  return {report_page(data, library), data["summary"].get<std::string>()};
}

}  // namespace spikeguard::analysis
