#include "commands/log_source.hpp"

#include <system_error>

#include "support/text.hpp"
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
  const std::filesystem::path file =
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
    if (!is_built_in(signal)) further.push_back(signal.name);
  }
  return flags.options(further);
}

bool is_built_in(const analysis::SignalSeries& signal) {
  return signal.name == "loss" || signal.name == "grad_norm";
}

}  // namespace spikeguard::cli
