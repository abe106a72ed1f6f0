#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "analysis/results_json.hpp"
#include "bindings.hpp"

namespace spikeguard::python {
namespace {

/// A run's name, steps and named columns.
using Run = std::tuple<std::string, std::vector<std::int64_t>,
                       std::vector<std::pair<std::string, analysis::Column>>>;

analysis::Series series_of(Run run) {
  auto& [name, steps, columns] = run;
  analysis::Series series{.name = std::move(name)};
  series.set_steps(std::move(steps));
  for (auto& [signal, values] : columns) {
    series.signals.push_back({.name = std::move(signal), .values = std::move(values)});
  }
  series.check();
  return series;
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

nb::tuple tune_runs(std::vector<Run> runs, const std::optional<std::filesystem::path>& config,
                    std::string_view options, double max_alarms, std::optional<int> ranks,
                    const std::vector<std::pair<std::int64_t, std::int64_t>>& bad_steps) {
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
  return nb::make_tuple(dump_json(analysis::tuned_options_json(tuning), 2),
                        dump_json(analysis::tuning_json(tuning)), tuning.warnings);
}

}  // namespace

void bind_analysis(nb::module_& module) {
  using namespace nb::literals;
  module.def("replay", &replay_run, "run"_a, "config"_a.none(), "options"_a);
  module.def("tune", &tune_runs, "runs"_a, "config"_a.none(), "options"_a, "max_alarms"_a,
             "ranks"_a.none(), "bad_steps"_a);
}

}  // namespace spikeguard::python
