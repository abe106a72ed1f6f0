#include <system_error>

#include <fmt/format.h>

#include "record/exclusion_file.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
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

void check_range_by_hand(BatchRange range) {
  for (const std::int64_t batch : {range.first, range.last}) {
    if (batch >= 0 && batch <= max_batch_by_hand) continue;
    throw InputError(fmt::format("{} is not a batch to exclude: those go from 0 to {}", batch,
                                 max_batch_by_hand));
  }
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

std::uint64_t count_batches(const std::vector<BatchRange>& ranges) {
  std::uint64_t count = 0;
  for (const BatchRange range : ranges) count += range.last - range.first + 1;
  return count;
}

ExtendedRecord exclude_by_hand(const std::filesystem::path& path,
                               const std::vector<ExcludeLine>& wanted,
                               const std::function<void(const std::string&)>& warn) {
  for (const ExcludeLine& line : wanted) check_range_by_hand(line.range);
  ExtendedRecord done{.file = file_to_extend(path)};
  std::error_code ignored;
  done.is_new = !std::filesystem::exists(done.file, ignored);

  ExclusionFile writer(done.file, {});
  for (const std::string& warning : writer.record().warnings) warn(warning);
  done.exclusions = writer.record().exclusions;
  const std::vector<ExclusionLine> fresh = without_known(wanted, done.exclusions);
  writer.append(fresh);

  const std::uint64_t before = count_batches(done.exclusions.ranges());
  for (const ExclusionLine& line : fresh) done.exclusions.add(line);
  done.added = count_batches(done.exclusions.ranges()) - before;
  return done;
}

}  // namespace spikeguard
