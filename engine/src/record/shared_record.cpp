#include "record/shared_record.hpp"

#include <unordered_set>
#include <vector>

#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {

SharedRecord::SharedRecord(Communicator& communicator, const GuardOptions& options, Files& files)
    : communicator_(communicator) {
  const std::string lines = detail::on_rank_zero(communicator, [&] {
    try {
      return open(options, files);
    } catch (const Error& error) {
      throw InputError(error.what());
    }
  });
  for (std::string_view rest = lines; !rest.empty();) {
    const auto end = rest.find('\n');
    exclusions_.add(line_from_json(parse_json(rest.substr(0, end), "an exclusion")));
    rest.remove_prefix(end + 1);
  }
}

// Returns the lines in force as JSON Lines.
std::string SharedRecord::open(const GuardOptions& options, Files& files) {
  std::string text;
  // The same line can stand twice, with a rollback between that superseded the first.
  std::unordered_multiset<std::string> unmatched;
  const auto take = [&](const ExclusionRecord& record, bool is_own) {
    for (const std::string& warning : record.warnings)
      detail::report(communicator_, options, warning);
    std::vector<ExclusionLine> fresh;
    for (const ExclusionLine& line : record.exclusions.lines()) {
      const std::string dump = dump_json(line_to_json(line));
      if (is_own) {
        unmatched.insert(dump);
      } else if (const auto match = unmatched.find(dump); match != unmatched.end()) {
        unmatched.erase(match);
        continue;
      }
      text += dump + "\n";
      fresh.push_back(line);
    }
    return fresh;
  };

  // Read first, so that a bad path leaves nothing behind.
  std::optional<ExclusionRecord> given;
  if (!options.excluded.empty()) {
    const auto path = exclusion_path(options.excluded);
    given = read_exclusions(path);
    require_same_order(path, given->order, options.data_order);
  }
  if (!options.directory.empty()) {
    files.create_folders(options.directory);
    file_.emplace(options.directory / exclusion_file_name, options.data_order, files);
    take(file_->record(), true);
  }
  if (given) {
    const auto fresh = take(*given, false);
    if (file_ && !fresh.empty()) file_->append(fresh);
  }
  return text;
}

void SharedRecord::append(std::span<const ExclusionLine> lines) {
  detail::on_rank_zero(communicator_, [&] {
    if (file_) file_->append(lines);
    return std::string();
  });
  for (const ExclusionLine& line : lines) exclusions_.add(line);
}

}  // namespace spikeguard
