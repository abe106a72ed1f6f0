#include <system_error>

#include <fmt/format.h>

#include "commands/commands.hpp"
#include "commands/ranges.hpp"
#include "flags/exit_code.hpp"
#include "record/exclusion_file.hpp"
#include "spikeguard/detail/text.hpp"
#include "terminal/exclusion_table.hpp"
#include "terminal/output.hpp"

namespace spikeguard::cli {
namespace {

// A name that is not there yet is a run's folder, unless it looks like a file's.
std::filesystem::path file_to_extend(const std::filesystem::path& path) {
  if (path.empty()) throw InputError("PATH is empty");
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return exclusion_path(path);
  if (path.string().find_first_not_of("0123456789-,") == std::string::npos) {
    throw InputError(fmt::format(
        "{0} looks like a RANGE, but PATH comes first; for a new folder of that name, write ./{0}",
        path.string()));
  }
  return path.extension().string().starts_with(".json") ? path : path / exclusion_file_name;
}

std::vector<ExcludeLine> wanted_lines(const ExcludeCommand& command) {
  if (command.ranges.empty() && !command.lightning.file) {
    throw InputError(
        "nothing to exclude: give a RANGE, such as 120 or 340-360, or --from-lightning");
  }
  std::vector<ExcludeLine> lines;
  for (const std::string& word : command.ranges) {
    for (const BatchRange range : parse_ranges(word)) lines.push_back({range, command.note});
  }
  if (!command.lightning.file) return lines;
  const std::string source =
      fmt::format("from {}, epoch {}", *command.lightning.file, command.lightning.epoch);
  for (const BatchRange range : command.lightning.batches()) {
    lines.push_back({range, command.note.empty() ? source : command.note});
  }
  return lines;
}

// The guard's own lines do not count as known, since a rollback may supersede them.
std::vector<ExclusionLine> without_known(const std::vector<ExcludeLine>& wanted,
                                         const Exclusions& exclusions) {
  BatchSet known;
  for (const ExclusionLine& line : exclusions.lines()) {
    if (std::holds_alternative<ExcludeLine>(line)) known.insert(range_of(line));
  }
  std::vector<ExclusionLine> fresh;
  for (const ExcludeLine& line : wanted) {
    const std::optional<BatchRange> around = known.range_around(line.range.first);
    if (around && around->last >= line.range.last) continue;
    known.insert(line.range);
    fresh.emplace_back(line);
  }
  return fresh;
}

}  // namespace

int ExcludeCommand::run() const {
  const std::vector<ExcludeLine> wanted = wanted_lines(*this);
  const std::filesystem::path file = file_to_extend(path);
  std::error_code ignored;
  const bool is_new = !std::filesystem::exists(file, ignored);

  ExclusionFile writer(file, {});
  for (const std::string& warning : writer.record().warnings) cli::note(warning);
  Exclusions exclusions = writer.record().exclusions;
  const std::vector<ExclusionLine> fresh = without_known(wanted, exclusions);
  writer.append(fresh);

  const std::uint64_t before = count_batches(exclusions.ranges());
  for (const ExclusionLine& line : fresh) exclusions.add(line);
  print(fmt::format("Added {} to {}{}.\n{}\n",
                    counted(count_batches(exclusions.ranges()) - before, "batch", "batches"),
                    is_new ? "the new file " : "", printable(file.string()),
                    exclusion_summary(exclusions)));
  return exit_done;
}

}  // namespace spikeguard::cli
