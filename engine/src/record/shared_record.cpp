#include "record/shared_record.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {
namespace {

// The lines of `given` that `own` lacks. An include line and a line that excludes the same batches
// mean something else in the other order, so `own` has them only if it has them in this one.
std::vector<ExclusionLine> lines_to_take_over(std::span<const ExclusionLine> given,
                                              std::span<const ExclusionLine> own) {
  // The same line can stand twice, with a line between that superseded the first.
  std::map<std::string, std::set<std::size_t>> unmatched;
  for (std::size_t place = 0; place < own.size(); ++place) {
    unmatched[dump_json(line_to_json(own[place]))].insert(place);
  }
  // Where the given lines so far stand in `own`, or will stand.
  std::vector<std::pair<BatchRange, std::size_t>> including;
  std::vector<std::pair<BatchRange, std::size_t>> excluding;
  std::vector<ExclusionLine> fresh;
  for (const ExclusionLine& line : given) {
    const bool includes = std::holds_alternative<IncludeLine>(line);
    const BatchRange range = range_of(line);
    std::size_t earliest = 0;
    for (const auto& [other, place] : includes ? excluding : including) {
      if (other.first > range.last || other.last < range.first) continue;
      earliest = std::max(earliest, place + 1);
    }
    std::set<std::size_t>& places = unmatched[dump_json(line_to_json(line))];
    const auto match = places.lower_bound(earliest);
    const bool is_fresh = match == places.end();
    (includes ? including : excluding)
        .emplace_back(range, is_fresh ? own.size() + fresh.size() : *match);
    if (is_fresh) {
      fresh.push_back(line);
    } else {
      places.erase(match);
    }
  }
  return fresh;
}

}  // namespace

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
  const auto warn = [&](const ExclusionRecord& record) {
    for (const std::string& warning : record.warnings) {
      detail::report(communicator_, options, warning);
    }
  };

  // Read first, so that a bad path leaves nothing behind.
  std::optional<ExclusionRecord> given;
  if (!options.excluded.empty()) {
    const auto path = exclusion_path(options.excluded);
    given = read_exclusions(path);
    require_same_order(path, given->order, options.data_order);
  }
  std::span<const ExclusionLine> own;
  if (!options.directory.empty()) {
    files.create_folders(options.directory);
    file_.emplace(options.directory / exclusion_file_name, options.data_order, files);
    warn(file_->record());
    own = file_->record().exclusions.lines();
  }
  std::vector<ExclusionLine> fresh;
  if (given) {
    warn(*given);
    fresh = lines_to_take_over(given->exclusions.lines(), own);
    if (file_) file_->append(fresh);
  }
  std::string text;
  for (const ExclusionLine& line : own) text += dump_json(line_to_json(line)) + "\n";
  for (const ExclusionLine& line : fresh) text += dump_json(line_to_json(line)) + "\n";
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
