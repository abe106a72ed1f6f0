#include "commands/log_source.hpp"

#include <system_error>

#include <fmt/format.h>

#include "commands/input_file.hpp"
#include "record/exclusion_file.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {
namespace {

logs::ReadOptions with_notes(logs::ReadOptions options) {
  options.on_note = note;
  return options;
}

}  // namespace

LogSource::LogSource(const std::string& path, logs::ReadOptions options)
    : path_(path), reader_(path, with_notes(std::move(options))) {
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
  read_run_files();
}

void LogSource::read_run_files() {
  if (const auto file = run_file(exclusion_file_name)) {
    exclusions_ = read_with_notes(*file).exclusions;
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

std::vector<std::string> LogSource::gaps() const {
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

bool LogSource::read_row() {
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

void LogSource::read_all() {
  while (read_row()) {
  }
}

std::optional<std::filesystem::path> LogSource::run_file(std::string_view name) const {
  if (!reader_.columns().own_log || path_ == "-") return std::nullopt;
  std::error_code ignored;
  std::filesystem::path file =
      (std::filesystem::is_directory(path_, ignored) ? path_ : path_.parent_path()) / name;
  if (!std::filesystem::exists(file, ignored)) return std::nullopt;
  return file;
}

GuardOptions LogSource::options(GuardFlags flags) const {
  if (const auto own = run_file("options.json"); own && !flags.config && !flags.preset) {
    flags.config = own->string();
    note("Using the run's own options, from " + printable(own->string()));
  }
  std::vector<std::string> further;
  for (const analysis::SignalSeries& signal : series_.signals) {
    if (signal.name != "loss" && signal.name != "grad_norm") further.push_back(signal.name);
  }
  return flags.options(further);
}

}  // namespace spikeguard::cli
