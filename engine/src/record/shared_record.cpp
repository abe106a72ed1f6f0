#include "record/shared_record.hpp"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>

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
    : communicator_(communicator), options_(options), files_(files), owner_(::getpid()) {
  const std::string lines = detail::on_rank_zero(communicator, [&] {
    try {
      return open();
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
std::string SharedRecord::open() {
  const auto warn = [&](const ExclusionRecord& record) {
    for (const std::string& warning : record.warnings) tell(warning);
  };

  // Read first, so that a bad path leaves nothing behind.
  std::optional<ExclusionRecord> given;
  if (!options_.excluded.empty()) {
    const auto path = exclusion_path(options_.excluded);
    given = read_exclusions(path);
    require_same_order(path, given->order, options_.data_order);
    given_order_ = given->order;
  }
  std::span<const ExclusionLine> own;
  if (!options_.directory.empty()) {
    folder_.emplace(options_.directory, files_);
    told_place_ = folder_->place();
    file_.emplace(options_.directory / exclusion_file_name, options_.data_order, *folder_,
                  [this](std::string_view text) { tell(text); });
    warn(file_->record());
    own = file_->record().exclusions.lines();
  }
  std::vector<ExclusionLine> fresh;
  if (given) {
    warn(*given);
    fresh = lines_to_take_over(given->exclusions.lines(), own);
    if (file_) {
      file_->learn_order(given->order);
      file_->append(fresh);
    }
  }
  std::string text;
  for (const ExclusionLine& line : own) text += dump_json(line_to_json(line)) + "\n";
  for (const ExclusionLine& line : fresh) text += dump_json(line_to_json(line)) + "\n";
  return text;
}

void SharedRecord::learn_order(const DataOrder& shown) {
  shown_ = shown;
  for (const auto& [key, member] : data_order_fields) {
    if (options_.data_order.*member) (shown_.*member).reset();
  }
  if (file_) file_->learn_order(shown_);
}

void SharedRecord::note_order(const DataOrder& shown) {
  learn_order(shown);
  if (exclusions_.ranges().empty()) return;
  detail::on_rank_zero(communicator_, [&] {
    require_same_order(options_.excluded, given_order_, shown_);
    if (file_) {
      require_same_order(options_.directory / exclusion_file_name, file_->record().order, shown_);
    }
    return std::string();
  });
}

void SharedRecord::append(std::span<const ExclusionLine> lines) {
  detail::on_rank_zero(communicator_, [&] {
    if (file_) {
      tell_of_folder();
      file_->append(lines);
    }
    return std::string();
  });
  for (const ExclusionLine& line : lines) exclusions_.add(line);
}

void SharedRecord::append_unheard(const ExclusionLine& line) {
  exclusions_.add(line);
  try {
    if (file_ && !folder_is_deleted()) file_->append({&line, 1});
  } catch (const Error& error) {
    tell(error.what());
  }
}

void SharedRecord::secure() {
  if (!file_) return;
  try {
    tell_of_folder();
    file_->secure();
  } catch (const TakenOver& error) {
    takeover_ = error.what();
    throw;
  }
}

void SharedRecord::secure_at_end() noexcept {
  if (std::exchange(owner_, std::nullopt) != ::getpid()) return;
  try {
    try {
      // Whoever cleared up after the last batch, or for a fresh start, does not want it back.
      if (!folder_is_deleted()) secure();
    } catch (const Error& error) {
      tell(fmt::format("the excluded-batches file could not be checked at the end: {}",
                       error.what()));
    }
  } catch (...) {
    // The user's log function has failed, so nobody can be told.
    return;
  }
}

void SharedRecord::tell(std::string_view text) const {
  detail::report(communicator_, options_, text);
}

void SharedRecord::tell_of_folder() {
  const std::filesystem::path place = folder_->place();
  if (std::exchange(told_place_, place) != place) {
    tell(fmt::format("the run's folder is now {}, and the run goes on there",
                     printable(place.native())));
  }
  if (folder_->take_news_of_deletion()) {
    tell(fmt::format(
        "{} was deleted during the run, with any checkpoints in it; the run makes it again",
        printable(place.native())));
  }
}

}  // namespace spikeguard
