// The files of a guarded run beside its log.

#include <algorithm>
#include <array>
#include <system_error>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "analysis/logged_run.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

bool is_there(const std::filesystem::path& file) {
  std::error_code ignored;
  return std::filesystem::exists(file, ignored);
}

std::filesystem::path folder_around(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return path;
  return path.has_parent_path() ? path.parent_path() : ".";
}

// Releases that wrote no status still wrote this for `spikeguard-train`.
RunStatus status_in_summary(const std::filesystem::path& file) {
  const Json summary = parse_json(read_text_file(file), file.string());
  const Fields fields(summary, file.string() + ": ");
  RunStatus status;
  bool is_finished = true;
  fields.read("finished", is_finished);
  fields.read("ranks", status.ranks);
  fields.read("steps", status.steps);
  status.ending = is_finished ? RunStatus::Ending::finished : RunStatus::Ending::stopped;
  return status;
}

ExclusionRecord read_record_and_no_log(const std::filesystem::path& file, const Notify& warn) {
  try {
    return read_record(file, warn);
  } catch (const InputError& error) {
    constexpr auto of_logs = std::to_array<std::string_view>({".log", ".out", ".txt", ".csv"});
    if (std::ranges::count(of_logs, file.extension().native()) == 0 || !is_there(file)) throw;
    throw InputError(fmt::format(
        "{}\nIf this is a training log and no record of the guard, use `spikeguard report`.",
        error.what()));
  }
}

}  // namespace

OwnRun read_run_folder(const std::filesystem::path& path, const Notify& warn) {
  const std::filesystem::path folder = folder_around(path);
  OwnRun run{.folder = folder};
  if (is_there(folder / exclusion_file_name)) run.set_record(read_record(folder, warn));
  try {
    const std::filesystem::path summary = folder / "summary.json";
    run.status = read_run_status(folder);
    if (!run.status && is_there(summary)) run.status = status_in_summary(summary);
    run.is_of_the_example = is_there(summary);
  } catch (const InputError& error) {
    warn(fmt::format("How the run ended is not known: {}", printable(error.what())));
  }
  const auto is_of_recovery = [](const ExclusionLine& line) {
    return std::holds_alternative<RecoveryLine>(line);
  };
  try {
    GuardOptions options;
    options.load(folder / "options.json");
    options.recover = is_there(folder / status_file_name) && run.status
                          ? run.status->recover
                          : std::ranges::any_of(run.exclusions().lines(), is_of_recovery);
    run.options = std::move(options);
  } catch (const InputError&) {
    // Whoever needs the options reports that.
    run.options.reset();
  }
  return run;
}

Series read_recorded_run(const std::filesystem::path& path, const Notify& warn) {
  const std::filesystem::path file = exclusion_path(path);
  Series series{.name = path.string(), .counts_batches = true, .own = OwnRun()};
  if (file.filename() != exclusion_file_name || !is_there(file)) {
    series.own->set_record(read_record_and_no_log(file, warn));
    return series;
  }
  const std::filesystem::path folder = folder_around(path);
  series.own = read_run_folder(folder, warn);
  if (!is_there(folder / "metrics.csv")) return series;
  try {
    // The first notes name the columns.
    bool is_open = false;
    const auto on_note = [&](const std::string& line) {
      if (is_open) warn(line);
    };
    LoggedRun run((folder / "metrics.csv").string(), {.on_note = on_note}, &*series.own);
    is_open = true;
    run.read_all();
    if (run.series().own) return std::move(run).series();
  } catch (const InputError& error) {
    warn(fmt::format("The run's log is left out: {}", printable(error.what())));
  }
  return series;
}

}  // namespace spikeguard::analysis
