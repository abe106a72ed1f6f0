#include <algorithm>

#include <fmt/format.h>

#include "analysis/results_json.hpp"
#include "commands/commands.hpp"
#include "commands/destination.hpp"
#include "commands/log_source.hpp"
#include "commands/ranges.hpp"
#include "flags/exit_code.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/output.hpp"
#include "terminal/trade_off_table.hpp"

namespace spikeguard::cli {
namespace {

// Each word is RANGES or LOG:RANGES.
std::vector<analysis::BadSteps> parse_bad_steps(const TuneCommand& command) {
  std::vector<analysis::BadSteps> all;
  for (std::string_view word : command.bad) {
    std::optional<std::size_t> log;
    if (const std::size_t colon = word.rfind(':'); colon != std::string_view::npos) {
      const auto named = std::ranges::find(command.logs, word.substr(0, colon));
      if (named == command.logs.end()) {
        throw InputError(fmt::format("--bad names '{}', which is not one of the logs",
                                     excerpt(word.substr(0, colon))));
      }
      log = static_cast<std::size_t>(named - command.logs.begin());
      word.remove_prefix(colon + 1);
    }
    for (const BatchRange range : parse_ranges(word)) all.push_back({log, range});
  }
  return all;
}

// A run's own detectors are the ones to improve on. Its actions stay out of the options file.
void take_detectors(const LogSource& source, const GuardFlags& flags, GuardOptions& options) {
  GuardOptions own = source.options(flags);
  for (const analysis::SignalSeries& signal : source.series().signals) {
    const DetectorOptions& detector = analysis::signal_options(own, signal.name).detector;
    if (detector.rule != Rule::adaptive) continue;
    analysis::signal_options(options, signal.name).detector = detector;
  }
}

std::vector<analysis::Series> read_logs(const TuneCommand& command,
                                        analysis::TuneRequest& request) {
  std::vector<analysis::Series> all;
  int ranks = 1;
  for (const std::string& path : command.logs) {
    LogSource source(path, command.read);
    if (source.series().counts_batches) take_detectors(source, command.guard, request.options);
    if (const auto& own = source.exclusions();
        own && !own->lines().empty() && !command.count_excluded) {
      analysis::add_excluded_as_bad(*own, all.size(), request);
      note("The batches that the run skipped are taken for real faults; see --count-excluded.");
    }
    ranks = std::max(ranks, source.ranks());
    source.read_all();
    all.push_back(std::move(source).series());
  }
  request.ranks = request.ranks.value_or(ranks);
  return all;
}

void print_tuning(const analysis::Tuning& tuning) {
  for (const analysis::SignalTuning& signal : tuning.signals) {
    print(fmt::format("\n{}\n{}", printable(signal.signal), trade_off_table(signal).text()));
  }
  print(fmt::format("\nSuggested for {}:\n", counted(tuning.ranks, "rank")));
  for (const analysis::SignalTuning& signal : tuning.signals) {
    print(wrapped(fmt::format("  {}: {}", printable(signal.signal), choice_summary(signal)), 4));
  }
  print(fmt::format("Replayed with these options, the {} {}.\n",
                    counted(tuning.rows, "step gives", "steps give"),
                    counted(tuning.replayed_alarms, "false alarm")));
  if (!tuning.warnings.empty()) print("\n");
  for (const std::string& warning : tuning.warnings) print(wrapped("Note: " + warning, 2));
}

void print_next_steps(const std::string& out) {
  print(fmt::format(
      "\nWrote {}. To guard a run with it:\n"
      "  trainer  spikeguard-train --out run --steps 1000 --config {}\n"
      "  Python   guard = spikeguard.Guard(model, optimizer, config={}), then guard.step(loss)\n"
      "  C++      spikeguard::GuardOptions options; options.load({});\n",
      printable(out), shell_word(out), dump_json(out), dump_json(out)));
}

}  // namespace

int TuneCommand::run() const {
  check_destination(out, logs);
  analysis::TuneRequest full = request;
  full.bad = parse_bad_steps(*this);
  full.options = guard.options(read.signals);
  const std::vector<analysis::Series> all = read_logs(*this, full);
  full.progress = Progress("settings tried");
  const analysis::Tuning tuning = analysis::tune(all, full);
  write_result(out, dump_json(analysis::tuned_options_json(tuning), 2) + '\n');

  if (json) {
    print(dump_json(analysis::tuning_json(tuning)) + '\n');
  } else {
    print_tuning(tuning);
    print_next_steps(out);
  }
  return exit_done;
}

}  // namespace spikeguard::cli
