#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/exclusions.hpp"
#include "analysis/logged_run.hpp"
#include "cli/flags.hpp"
#include "terminal.hpp"

// Each command's parsed arguments. `run` returns the exit code, or throws.

namespace spikeguard::cli {

/// The guard's flags, and the one that `spikeguard-train` has in a meaning of its own.
struct ReplayFlags : GuardFlags {
  bool recover = false;
};

struct ConvertCommand {
  std::string log;
  logs::ReadOptions read{.on_note = note};

  int run() const;
};

struct ReplayCommand {
  std::string log;
  logs::ReadOptions read{.on_note = note};
  ReplayFlags guard;
  bool json = false;
  bool all = false;
  bool follow = false;
  std::optional<double> idle_timeout;
  bool fail_on_event = false;

  int run() const;
};

struct TuneCommand {
  std::vector<std::string> logs;
  logs::ReadOptions read{.on_note = note};
  ReplayFlags guard;
  /// Its `options` and `bad` are set by `run`.
  analysis::TuneRequest request{.progress = search_progress()};
  std::string out = "spikeguard.json";
  std::vector<std::string> bad;
  bool count_excluded = false;
  bool json = false;

  int run() const;
};

struct ReportCommand {
  std::string log;
  logs::ReadOptions read{.on_note = note};
  ReplayFlags guard;
  analysis::ReportRequest request{.progress = search_progress()};
  std::string out = "report.html";

  int run() const;
};

struct InspectCommand {
  std::string path;
  bool json = false;
  bool samples = false;

  int run() const;
};

struct ExcludeCommand {
  std::string path;
  std::vector<std::string> ranges;
  std::string note;
  analysis::LightningImport lightning;

  int run() const;
};

struct IncludeCommand {
  std::string path;
  std::vector<std::string> ranges;
  std::string note;

  int run() const;
};

struct ExportCommand {
  std::string path;
  std::string out;

  int run() const;
};

}  // namespace spikeguard::cli
