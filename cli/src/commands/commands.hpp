#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/log_reader.hpp"
#include "analysis/tune.hpp"
#include "commands/lightning_import.hpp"
#include "flags/guard_flags.hpp"

// Each command's parsed arguments. `run` returns the exit code, or throws.
namespace spikeguard::cli {

struct ConvertCommand {
  std::string log;
  logs::ReadOptions read;

  int run() const;
};

struct ReplayCommand {
  std::string log;
  logs::ReadOptions read;
  GuardFlags guard;
  bool json = false;
  bool all = false;
  bool follow = false;
  std::optional<double> idle_timeout;
  bool fail_on_event = false;

  int run() const;
};

struct TuneCommand {
  std::vector<std::string> logs;
  logs::ReadOptions read;
  GuardFlags guard;
  /// Its `options`, `bad` and `progress` are set by `run`.
  analysis::TuneRequest request;
  std::string out = "spikeguard.json";
  std::vector<std::string> bad;
  bool count_excluded = false;
  bool json = false;

  int run() const;
};

struct ReportCommand {
  std::string log;
  logs::ReadOptions read;
  GuardFlags guard;
  std::string out = "report.html";
  std::optional<std::string> excluded;
  double max_alarms = analysis::TuneRequest{}.max_alarms;
  bool no_tuning = false;
  std::optional<std::string> plotly;

  int run() const;
};

struct InspectCommand {
  std::string path;
  bool json = false;

  int run() const;
};

struct ExcludeCommand {
  std::string path;
  std::vector<std::string> ranges;
  std::string note;
  LightningImport lightning;

  int run() const;
};

}  // namespace spikeguard::cli
