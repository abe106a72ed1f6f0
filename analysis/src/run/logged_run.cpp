#include "analysis/logged_run.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <system_error>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {

/// The file in which a run has kept the rows that one return cut off its log.
struct AbandonedRows {
  logs::Columns columns;
  std::vector<logs::Row> rows;
};

namespace {

logs::ReadOptions with_asides(logs::ReadOptions read) {
  read.asides.assign(aside_columns.begin(), aside_columns.end());
  return read;
}

std::optional<double> value_named(const logs::Values& values, const logs::Columns& columns,
                                  const std::string& name) {
  const auto further = std::ranges::find(columns.signals, name);
  if (further != columns.signals.end()) return values.signals[further - columns.signals.begin()];
  if (name == loss_name) return values.loss;
  return name == grad_norm_name ? values.grad_norm : std::nullopt;
}

// A run's own detectors are the ones to improve on. Its actions stay out of the options file.
void take_detectors(const Series& series, GuardOptions own, GuardOptions& options) {
  for (const SignalSeries& signal : series.signals) {
    const DetectorOptions& detector = signal_options(own, signal.name).detector;
    if (detector.rule == Rule::adaptive) signal_options(options, signal.name).detector = detector;
  }
}

}  // namespace

LoggedRun::LoggedRun(const std::string& path, const logs::ReadOptions& read, const OwnRun* folder)
    : read_(with_asides(read)), reader_(path, read_) {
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
  // With another step, the rows no longer match the record.
  if (!columns.own_log || columns.step != "batch") return;
  series_.own = folder != nullptr ? *folder
                : path == "-"     ? OwnRun()
                                  : read_run_folder(path, read.on_note);
  returns_in_log_ = series_.own->all_returns.size();
}

std::optional<std::filesystem::path> LoggedRun::options_file() const {
  if (!series_.own || series_.own->folder.empty()) return std::nullopt;
  std::filesystem::path file = series_.own->folder / "options.json";
  std::error_code ignored;
  return exists(file, ignored) ? std::optional(std::move(file)) : std::nullopt;
}

int LoggedRun::ranks() const {
  if (!series_.own || series_.ranks() > 1) return series_.ranks();
  if (series_.own->status) return series_.own->status->ranks;
  int ranks = 1;
  for (const ExclusionLine& line : series_.own->exclusions().lines()) {
    if (const auto* skip = std::get_if<SkipLine>(&line)) ranks = skip->rank_count;
  }
  return ranks;
}

std::vector<std::string> LoggedRun::caveats() const {
  std::vector<std::string> sentences;
  if (!series_.own) return sentences;
  if (!series_.own->acted()) {
    sentences.emplace_back(
        "The guard changed nothing in this run, so the actions are those that it would have "
        "taken.");
  }
  if (ranks() > series_.ranks()) {
    sentences.push_back(fmt::format(
        "The run had {} ranks, but logged only their mean. What single ranks flagged is taken from "
        "its record, and cannot be judged anew with other options; the trainer's --log-ranks "
        "allows that.",
        ranks()));
  }
  const auto has_no_rows = [&](const Return& back) {
    const auto file = abandoned_.find(back.line);
    return file != abandoned_.end() && file->second->rows.empty();
  };
  if (std::ranges::any_of(series_.own->returns, has_no_rows)) {
    sentences.emplace_back(
        "The run rolled back, and its folder does not have all the batches that it abandoned. The "
        "event that sent it back is taken from its record.");
  }
  return sentences;
}

void LoggedRun::append(const logs::Row& row, const logs::Columns& columns) {
  const bool goes_back = series_.own && series_.rows() > 0 && row.step <= series_.steps.back();
  if (row.restart || goes_back) series_.restarts.push_back(series_.rows());
  if (series_.own) {
    if (!row.events.empty()) series_.own->notes[series_.rows()] = parse_short_events(row.events);
    for (std::size_t i = 0; i < aside_columns.size(); ++i) {
      const auto value = i < row.asides.size() ? row.asides[i] : std::nullopt;
      series_.own->asides.at(i).push_back(value.value_or(std::numeric_limits<double>::quiet_NaN()));
    }
  }
  series_.steps.push_back(row.step);
  next_batch_ = row.step + 1;
  for (SignalSeries& signal : series_.signals) {
    signal.values.push_back(value_named(row, columns, signal.name));
    for (std::size_t rank = 0; rank < signal.ranks.size(); ++rank) {
      signal.ranks[rank].push_back(rank < row.ranks.size()
                                       ? value_named(row.ranks[rank], columns, signal.name)
                                       : std::nullopt);
    }
  }
}

bool LoggedRun::read_row() {
  const bool has_row = reader_.next(row_);
  rows_handed_out_ = series_.rows();
  if (series_.own) {
    if (read_.wait_for_more) reread_record();
    if (!has_row || row_.restart) returns_in_log_ = series_.own->all_returns.size();
    append_returns_before(has_row ? row_.step : max_batch);
    row_.restart = false;
  }
  if (has_row) append(row_, reader_.columns());
  if (has_row && series_.own) append_returns_before(row_.step + 1);
  return series_.rows() > rows_handed_out_;
}

void LoggedRun::read_all() {
  while (read_row()) {
  }
}

void LoggedRun::reread_record() {
  OwnRun& run = *series_.own;
  std::error_code missing;
  const std::uintmax_t size = file_size(run.folder / exclusion_file_name, missing);
  if (run.folder.empty() || missing || std::exchange(record_size_, size) == size) return;
  ExclusionRecord record = read_record(run.folder, [](const std::string&) {});
  // The rows so far refer to the lines by their places.
  if (record.exclusions.lines().size() > run.exclusions().lines().size()) {
    run.set_record(std::move(record));
  }
}

// A return cuts the log at its `to_batch`, so a row from there on was written after it, and after
// all returns before it. One in place cuts nothing.
void LoggedRun::append_returns_before(std::int64_t batch) {
  const OwnRun& run = *series_.own;
  std::size_t end = 0;
  for (std::size_t i = run.returns.size(); i < run.all_returns.size(); ++i) {
    const Return& back = run.all_returns[i];
    const bool has_passed = run.is_in_place(back) ? batch > run.trouble_of(back).batch
                                                  : batch >= back.to_batch && i < returns_in_log_;
    if (has_passed) end = i + 1;
  }
  while (run.returns.size() < end) append_return();
}

void LoggedRun::append_return() {
  OwnRun& run = *series_.own;
  const std::size_t index = run.returns.size();
  Return back = run.all_returns[index];
  // The start of this attempt may have been cut off only by a later return that went further back.
  std::vector<std::pair<std::shared_ptr<const AbandonedRows>, std::int64_t>> parts;
  std::int64_t end = max_batch;
  for (std::size_t i = index; i < run.all_returns.size() && end > next_batch_; ++i) {
    if (run.all_returns[i].to_batch >= end || run.is_in_place(run.all_returns[i])) continue;
    parts.emplace_back(abandoned_by(i), std::exchange(end, run.all_returns[i].to_batch));
  }
  const std::int64_t batch = run.trouble_of(back).batch;
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    for (const logs::Row& row : part->first->rows) {
      const bool is_new = row.step >= next_batch_ && row.step < part->second && row.step <= batch;
      if (is_new) append(row, part->first->columns);
    }
  }
  const bool has_its_row = series_.rows() > rows_handed_out_ && series_.steps.back() == batch &&
                           (index == 0 || run.returns.back().row + 1 < series_.rows());
  if (!has_its_row) {
    logs::Row blank;
    blank.step = batch;
    append(blank, {});
  }
  back.row = series_.rows() - 1;
  run.returns.push_back(back);
  if (!run.is_in_place(back)) next_batch_ = back.to_batch;
}

std::shared_ptr<const AbandonedRows> LoggedRun::abandoned_by(std::size_t index) {
  const OwnRun& run = *series_.own;
  const Return& back = run.all_returns[index];
  if (const auto known = abandoned_.find(back.line); known != abandoned_.end())
    return known->second;
  const auto kept = std::make_shared<AbandonedRows>();
  abandoned_[back.line] = kept;
  const std::filesystem::path file = run.folder / abandoned_rows_file(back.number);
  if (std::error_code ignored; !exists(file, ignored)) return kept;
  logs::ReadOptions read = read_;
  read.on_note = [](const std::string&) {};
  read.wait_for_more = nullptr;
  try {
    logs::LogReader reader(file, read);
    kept->columns = reader.columns();
    for (logs::Row row; reader.next(row);) kept->rows.push_back(std::move(row));
  } catch (const InputError& error) {
    read_.on_note(fmt::format("Abandoned batches are left out: {}", printable(error.what())));
  }
  // Lines were deleted from the record by hand, so that its returns have other numbers now.
  if (!kept->rows.empty() && kept->rows.back().step != run.trouble_of(back).batch) {
    kept->rows.clear();
  }
  return kept;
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
  const bool has_named_faults = !request.bad.empty();
  std::vector<Series> all;
  int ranks = 1;
  for (const std::string& path : paths) {
    LoggedRun run(path, read);
    if (run.series().counts_batches) take_detectors(run.series(), options_of(run), request.options);
    if (const auto& own = run.series().own; own && !count_excluded) {
      add_excluded_as_bad(own->exclusions(), all.size(), request);
      if (!own->exclusions().ranges().empty()) {
        read.on_note(
            "The batches that the run skipped are taken for real faults, unless they are hard "
            "data; see --count-excluded.");
      }
    }
    ranks = std::max(ranks, run.ranks());
    run.read_all();
    all.push_back(kept_series(std::move(run).series()));
  }
  request.ranks = request.ranks.value_or(ranks);
  Tuning tuning = tune(all, request);
  for (const Series& log : all) {
    if (has_named_faults || !has_ended_worse(log)) continue;
    tuning.warnings.push_back(fmt::format(
        "The loss in {} ended far above its best, yet its last steps count as healthy. Name the "
        "steps of the failure with --bad, or tune on a run that went well.",
        printable(log.name)));
  }
  return tuning;
}

}  // namespace spikeguard::analysis
