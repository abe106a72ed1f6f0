#include <fmt/format.h>

#include "commands/commands.hpp"
#include "commands/destination.hpp"
#include "commands/input_file.hpp"
#include "commands/log_source.hpp"
#include "flags/exit_code.hpp"
#include "record/exclusion_file.hpp"
#include "report/page.hpp"
#include "report/report_data.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {
namespace {

// A log that cannot be tuned on is still worth drawing.
Json trade_off_data(const analysis::Series& series, analysis::TuneRequest request) {
  constexpr std::size_t long_log = 200'000;
  if (series.rows() > long_log) request.windows = {request.options.loss.detector.window};
  try {
    analysis::Tuning tuning = analysis::tune({&series, 1}, request);
    if (series.rows() > long_log) {
      tuning.warnings.emplace_back(
          "The log is long, so only thresholds were compared. `spikeguard tune` also compares "
          "windows.");
    }
    return tuning_data(tuning);
  } catch (const analysis::NothingToTune& error) {
    return {{"signals", Json::array()},
            {"warnings", Json::array({fmt::format("There is none: {}.", error.what())})}};
  }
}

}  // namespace

int ReportCommand::run() const {
  check_destination(out, {log, excluded.value_or(""), guard.config.value_or("")});
  const std::string library = plotting_library(plotly);
  LogSource source(log, read);
  const GuardOptions options = source.options(guard);
  std::optional<Exclusions> exclusions = source.exclusions();
  if (excluded) exclusions = read_with_notes(exclusion_path(*excluded)).exclusions;
  source.read_all();

  const analysis::Replay replay = analysis::replay(source.series(), options, true);
  Json data = run_data(source.series(), replay);
  data["gaps"] = source.gaps();
  if (exclusions) data["exclusions"] = exclusion_data(*exclusions);
  if (!no_tuning) {
    analysis::TuneRequest request{.options = options,
                                  .max_alarms = max_alarms,
                                  .ranks = source.ranks(),
                                  .progress = Progress("settings tried")};
    if (exclusions) analysis::add_excluded_as_bad(*exclusions, 0, request);
    data["tuning"] = trade_off_data(source.series(), request);
  }
  write_result(out, report_page(data, library));
  print(fmt::format("{}\nWrote {}. Open it in a browser; it needs no network.\n",
                    data["summary"].get<std::string>(), printable(out)));
  return exit_done;
}

}  // namespace spikeguard::cli
