#include "analysis/logged_run.hpp"

#include <algorithm>
#include <system_error>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

// A run's own detectors are the ones to improve on. Its actions stay out of the options file.
void take_detectors(const Series& series, GuardOptions own, GuardOptions& options) {
  for (const SignalSeries& signal : series.signals) {
    const DetectorOptions& detector = signal_options(own, signal.name).detector;
    if (detector.rule == Rule::adaptive) signal_options(options, signal.name).detector = detector;
  }
}

}  // namespace

LoggedRun::LoggedRun(const std::string& path, const logs::ReadOptions& read)
    : path_(path), reader_(path, read) {
  const logs::Columns& columns = reader_.columns();
  series_.name = path == "-" ? "standard input" : path;
  const auto add = [&](const std::string& name) {
    series_.signals.push_back({.name = name});
    series_.signals.back().ranks.resize(static_cast<std::size_t>(columns.ranks));
  };
  if (!columns.loss.empty()) add("loss");
  if (!columns.grad_norm.empty()) add("grad_norm");
  for (const std::string& name : columns.signals) add(name);
  series_.counts_batches = columns.own_log;
  ranks_ = series_.ranks();

  if (const auto file = run_file(exclusion_file_name)) {
    exclusions_ = read_record(*file, read.on_note).exclusions;
    for (const ExclusionLine& line : exclusions_->lines()) {
      const auto* skip = std::get_if<SkipLine>(&line);
      if (skip != nullptr && series_.ranks() == 1) ranks_ = skip->rank_count;
    }
  }
  if (const auto file = run_file("summary.json"); file && series_.ranks() == 1) {
    const Json summary = parse_json(read_text_file(*file), file->string());
    Fields(summary, file->string() + ": ").read("ranks", ranks_);
  }
}

std::vector<std::string> LoggedRun::gaps() const {
  std::vector<std::string> sentences;
  if (ranks_ > series_.ranks()) {
    sentences.push_back(
        fmt::format("The run had {} ranks, but logged only their mean. With --log-ranks, this "
                    "would also show what single ranks flagged.",
                    ranks_));
  }
  if (exclusions_ && exclusions_->rollback_count() > 0) {
    sentences.emplace_back(
        "The run rolled back, and the batches that it abandoned are no longer in its log. Its "
        "exclusions say why.");
  }
  return sentences;
}

bool LoggedRun::read_row() {
  if (!reader_.next(row_)) return false;
  if (row_.restart) series_.restarts.push_back(series_.rows());
  series_.steps.push_back(row_.step);

  auto signal = series_.signals.begin();
  const auto take = [&](const auto& value_in) {
    signal->values.push_back(value_in(row_));
    for (std::size_t rank = 0; rank < signal->ranks.size(); ++rank) {
      signal->ranks[rank].push_back(value_in(row_.ranks[rank]));
    }
    ++signal;
  };
  const logs::Columns& columns = reader_.columns();
  if (!columns.loss.empty()) take([](const logs::Values& values) { return values.loss; });
  if (!columns.grad_norm.empty()) take([](const logs::Values& values) { return values.grad_norm; });
  for (std::size_t i = 0; i < columns.signals.size(); ++i) {
    take([i](const logs::Values& values) { return values.signals[i]; });
  }
  return true;
}

void LoggedRun::read_all() {
  while (read_row()) {
  }
}

// The file of that name in the run's folder, if the log is a guarded run's own and has one.
std::optional<std::filesystem::path> LoggedRun::run_file(std::string_view name) const {
  if (!reader_.columns().own_log || path_ == "-") return std::nullopt;
  std::error_code ignored;
  std::filesystem::path file =
      (std::filesystem::is_directory(path_, ignored) ? path_ : path_.parent_path()) / name;
  if (!std::filesystem::exists(file, ignored)) return std::nullopt;
  return file;
}

std::vector<std::string> LoggedRun::further_signals() const {
  std::vector<std::string> names;
  for (const SignalSeries& signal : series_.signals) {
    if (signal.name != loss_name && signal.name != grad_norm_name) names.push_back(signal.name);
  }
  return names;
}

Tuning tune_logs(const std::vector<std::string>& paths, const logs::ReadOptions& read,
                 const OptionsOf& options_of, TuneRequest request, bool count_excluded) {
  std::vector<Series> all;
  int ranks = 1;
  for (const std::string& path : paths) {
    LoggedRun run(path, read);
    if (run.series().counts_batches) take_detectors(run.series(), options_of(run), request.options);
    if (const auto& own = run.exclusions(); own && !own->ranges().empty() && !count_excluded) {
      add_excluded_as_bad(*own, all.size(), request);
      read.on_note(
          "The batches that the run skipped are taken for real faults; see --count-excluded.");
    }
    ranks = std::max(ranks, run.ranks());
    run.read_all();
    all.push_back(std::move(run).series());
  }
  request.ranks = request.ranks.value_or(ranks);
  return tune(all, request);
}

}  // namespace spikeguard::analysis
