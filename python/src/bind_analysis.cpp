// What the commands do, as functions: each calls the code that its command calls.

#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "analysis/exclusions.hpp"
#include "analysis/tune.hpp"
#include "bindings.hpp"

namespace spikeguard::python {
namespace {

/// A run's name, steps and named columns.
using Run = std::tuple<std::string, std::vector<std::int64_t>,
                       std::vector<std::pair<std::string, analysis::Column>>>;
using Ranges = std::vector<std::pair<std::int64_t, std::int64_t>>;

analysis::Series series_of(Run run) {
  return std::apply(analysis::series_from_columns, std::move(run));
}

nb::list replay_run(Run run, const std::optional<std::filesystem::path>& config,
                    std::string_view options) {
  nb::list events;
  const analysis::Replay replay =
      analysis::replay(series_of(std::move(run)), options_from(config, options));
  for (const analysis::LoggedEvent& logged : replay.events) {
    events.append(event_fields(logged.event));
  }
  return events;
}

std::string tune_runs(std::vector<Run> runs, const std::optional<std::filesystem::path>& config,
                      std::string_view options, double max_alarms, std::optional<int> ranks,
                      const Ranges& bad_steps, const std::optional<std::filesystem::path>& out) {
  std::optional<analysis::OutputFile> file;
  if (out) file.emplace("the options file", *out);
  std::vector<analysis::Series> logs;
  logs.reserve(runs.size());
  for (Run& run : runs) logs.push_back(series_of(std::move(run)));
  analysis::TuneRequest request{
      .options = options_from(config, options), .max_alarms = max_alarms, .ranks = ranks};
  for (const auto& [first, last] : bad_steps) request.bad.push_back({.steps = {first, last}});
  // Lets Ctrl-C end a long search.
  request.progress = [](std::size_t /*done*/, std::size_t /*total*/) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  const analysis::Tuning tuning = analysis::tune(logs, request);
  if (file) file->write(analysis::tuned_options_text(tuning));
  return dump_json(analysis::tuning_json(tuning));
}

nb::tuple exclusions_in_force(const std::filesystem::path& path, const analysis::Notify& warn) {
  const Exclusions exclusions = analysis::read_record(path, warn).exclusions;
  Ranges ranges;
  for (const BatchRange range : exclusions.ranges()) ranges.emplace_back(range.first, range.last);
  std::vector<std::string> lines;
  for (std::size_t index = 0; index < exclusions.lines().size(); ++index) {
    if (exclusions.is_superseded(index)) continue;
    lines.push_back(dump_json(line_to_json(exclusions.lines()[index])));
  }
  return nb::make_tuple(ranges, lines, exclusions.dropped_indices());
}

void exclude_ranges(const std::filesystem::path& path, const Ranges& ranges,
                    const std::string& note, const analysis::Notify& warn) {
  std::vector<ExcludeLine> lines;
  lines.reserve(ranges.size());
  for (const auto& [first, last] : ranges) lines.push_back({{first, last}, note});
  const ExtendedRecord done = exclude_by_hand(path, lines, warn);
  if (const auto setback = analysis::setback_note(path, done)) warn(*setback);
}

void include_ranges(const std::filesystem::path& path, const Ranges& ranges,
                    const std::string& note, const analysis::Notify& warn) {
  std::vector<BatchRange> wanted;
  wanted.reserve(ranges.size());
  for (const auto& [first, last] : ranges) wanted.push_back({first, last});
  const ExtendedRecord done = include_by_hand(path, wanted, note, warn);
  if (done.changed.empty()) warn(analysis::inclusion_sentence(done));
  if (const auto setback = analysis::setback_note(path, done)) warn(*setback);
}

}  // namespace

void bind_analysis(nb::module_& module) {
  using namespace nb::literals;
  module.def("replay", &replay_run, "run"_a, "config"_a.none(), "options"_a);
  module.def("tune", &tune_runs, "runs"_a, "config"_a.none(), "options"_a, "max_alarms"_a,
             "ranks"_a.none(), "bad_steps"_a, "out"_a.none());
  module.def("read_exclusions", &exclusions_in_force);
  module.def("exclude", &exclude_ranges);
  module.def("include", &include_ranges);
}

}  // namespace spikeguard::python
