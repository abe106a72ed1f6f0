#include "record/status_file.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "guard/guard_internals.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

constexpr int status_version = 1;
// In the order of RunStatus::Ending.
constexpr auto ending_spellings =
    std::to_array<std::string_view>({"none", "finished", "stopped", "raised", "failed", "left"});
constexpr std::array status_switches{std::pair{"enabled", &RunStatus::enabled},
                                     std::pair{"watch", &RunStatus::watch},
                                     std::pair{"recover", &RunStatus::recover},
                                     std::pair{"restore_points", &RunStatus::has_restore_points}};

bool is_an_error(RunStatus::Ending ending) {
  return ending == RunStatus::Ending::raised || ending == RunStatus::Ending::failed;
}

std::string status_text(const RunStatus& status) {
  Json json = {{"version", status_version}, {"ranks", status.ranks}};
  for (const auto& [key, member] : status_switches) json[key] = status.*member;
  json["ending"] = to_string(status.ending);
  json["steps"] = status.steps;
  json["message"] = status.message;
  return dump_json(json, 2) + '\n';
}

RunStatus status_from(const Fields& fields) {
  fields.version(status_version);
  RunStatus status;
  for (const auto& [key, member] : status_switches) fields.read(key, status.*member);
  fields.read("ranks", status.ranks);
  if (status.ranks < 1) fields.refuse("ranks", "at least 1");
  fields.read("steps", status.steps);
  if (status.steps < 0) fields.refuse("steps", "at least 0");
  fields.read("message", status.message);
  const auto* ending = std::ranges::find(ending_spellings, fields.text("ending"));
  if (ending == ending_spellings.end()) {
    fields.refuse("ending", fmt::format("one of {}", fmt::join(ending_spellings, ", ")));
  }
  status.ending = static_cast<RunStatus::Ending>(ending - ending_spellings.begin());
  return status;
}

}  // namespace

std::string_view to_string(RunStatus::Ending ending) {
  return ending_spellings.at(static_cast<std::size_t>(ending));
}

std::optional<RunStatus> read_run_status(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / status_file_name;
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return std::nullopt;
  const std::string text = read_text_file(file);
  try {
    const Json json = parse_json(text, "it");
    return status_from(Fields(json));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", printable(file.native()), error.what()));
  }
}

StatusFile::StatusFile(Guard& guard, Communicator& communicator, bool has_restore_points)
    : guard_(guard),
      communicator_(communicator),
      status_{.enabled = guard.options().enabled,
              .watch = guard.options().watch,
              .recover = guard.options().recover,
              .has_restore_points = has_restore_points,
              .ranks = communicator.size()} {}

StatusFile::~StatusFile() {
  try {
    const bool is_unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    note_exit(is_unwinding ? std::optional<std::string>("") : std::nullopt);
  } catch (...) {
    // The user's log function has failed, so nobody can be told.
    return;
  }
}

void StatusFile::note_exit(std::optional<std::string> error) {
  using enum RunStatus::Ending;
  // A start that judged nothing has nothing to add to what the last one left.
  if (::getpid() != process_ || (!written_ && status_.ending == none)) return;
  if (error) note_ending(failed, std::move(*error));
  if (status_.ending == none) status_.ending = left;
  if (written_ != status_.ending) write();
}

void StatusFile::note_verdict() {
  status_.ending = RunStatus::Ending::none;
  status_.message.clear();
  if (written_ != status_.ending) write();
}

void StatusFile::note_ending(RunStatus::Ending ending, std::string message) {
  if (is_an_error(status_.ending)) return;
  status_.ending = ending;
  status_.message = std::move(message);
  // A launcher may kill this rank before its destructors run.
  if (ending != RunStatus::Ending::finished && written_ != ending) write();
}

void StatusFile::write() {
  written_ = status_.ending;
  status_.steps = guard_.position().step;
  const GuardOptions& options = guard_.options();
  if (communicator_.rank() != 0 || options.directory.empty()) return;
  SharedRecord& record = GuardInternals::record(guard_);
  try {
    if (record.folder_is_deleted() || record.takeover()) return;
    record.files().replace(options.directory / status_file_name, status_text(status_));
  } catch (const Error& error) {
    detail::report(
        communicator_, options,
        fmt::format("`spikeguard inspect` may not know how this run ended: {}", error.what()));
  }
}

}  // namespace spikeguard
