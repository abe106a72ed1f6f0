// The ranks and hosts that the events on record point at.

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

// The batches that one rank alone spoilt, in a job of several.
struct Spoilt {
  BatchSet batches;
  // Where the fault did not come back when the batch was run again.
  BatchSet transient;
  std::set<std::string> troubles;

  std::uint64_t count() const { return count_batches(batches.ranges()); }
};

using SpoiltByPlace = std::map<std::pair<std::string, int>, Spoilt>;

// In a job of one rank, that rank is no clue. A rollback's line does not give the rank count.
bool has_several_ranks(const Exclusions& exclusions) {
  return std::ranges::any_of(exclusions.lines(), [](const ExclusionLine& line) {
    const auto* skip = std::get_if<SkipLine>(&line);
    const auto* finding = std::get_if<RecoveryLine>(&line);
    const Event* event = event_of(line);
    return (skip != nullptr && skip->rank_count > 1) ||
           (finding != nullptr && finding->rank_count > 1) ||
           (event != nullptr && !event->ranks.empty() && event->ranks.back() > 0);
  });
}

// Superseded lines count too: a rollback undoes the damage, not the fault.
SpoiltByPlace find_spoilt(const Exclusions& exclusions) {
  SpoiltByPlace found;
  if (!has_several_ranks(exclusions)) return found;
  for (const ExclusionLine& line : exclusions.lines()) {
    const Event* event = event_of(line);
    if (event == nullptr || event->ranks.size() != 1) continue;
    const auto* finding = std::get_if<RecoveryLine>(&line);
    if (finding != nullptr && (finding->cause != Cause::hardware || finding->rank_count == 1)) {
      continue;
    }
    const auto* skip = std::get_if<SkipLine>(&line);
    if (skip != nullptr ? skip->rank_count == 1 : event->host.empty()) continue;
    Spoilt& spoilt = found[{event->host, event->ranks.front()}];
    spoilt.batches.insert({event->batch, event->batch});
    if (event->transient) spoilt.transient.insert({event->batch, event->batch});
    spoilt.troubles.insert(fmt::format("{} {}", event->signal, to_string(event->kind)));
  }
  return found;
}

// A rank, or a whole host, that spoilt several batches.
struct Culprit {
  // Empty for a host on which several ranks were at fault.
  std::optional<int> rank;
  std::string host;
  std::uint64_t batches = 0;
};

struct Recurrence {
  std::uint64_t single_rank_batches = 0;
  // Those with more than one of them, most first.
  std::vector<Culprit> culprits;
};

Recurrence find_recurrence(const Exclusions& exclusions) {
  Recurrence found;
  BatchSet all;
  std::map<std::string, std::pair<int, BatchSet>> ranks_and_batches_by_host;
  for (const auto& [place, spoilt] : find_spoilt(exclusions)) {
    found.culprits.push_back({place.second, place.first, spoilt.count()});
    auto& [ranks, batches] = ranks_and_batches_by_host[place.first];
    ++ranks;
    for (const BatchRange range : spoilt.batches.ranges()) {
      all.insert(range);
      batches.insert(range);
    }
  }
  for (const auto& [host, of_host] : ranks_and_batches_by_host) {
    if (of_host.first == 1 || host.empty()) continue;
    found.culprits.push_back({{}, host, count_batches(of_host.second.ranges())});
  }
  found.single_rank_batches = count_batches(all.ranges());
  std::erase_if(found.culprits, [](const Culprit& culprit) { return culprit.batches < 2; });
  std::ranges::stable_sort(found.culprits, std::greater{}, &Culprit::batches);
  return found;
}

}  // namespace

Table rank_table(const Exclusions& exclusions) {
  Table table{.columns = {{"rank", true},
                          {"host"},
                          {"events", true},
                          {"did not repeat", true},
                          {"what"},
                          {"at batches"}}};
  const SpoiltByPlace found = find_spoilt(exclusions);
  std::vector<const SpoiltByPlace::value_type*> sorted;
  for (const auto& entry : found) sorted.push_back(&entry);
  std::ranges::stable_sort(sorted, std::greater{},
                           [](const auto* entry) { return entry->second.count(); });
  for (const auto* entry : sorted) {
    const auto& [place, spoilt] = *entry;
    table.rows.push_back({std::to_string(place.second), place.first, with_commas(spoilt.count()),
                          with_commas(count_batches(spoilt.transient.ranges())),
                          fmt::format("{}", fmt::join(spoilt.troubles, ", ")),
                          name_ranges(spoilt.batches.ranges())});
  }
  return table;
}

Json recurrence_json(const Exclusions& exclusions) {
  Json recurring = Json::array();
  for (const Culprit& culprit : find_recurrence(exclusions).culprits) {
    recurring.push_back({{"rank", culprit.rank ? Json(*culprit.rank) : Json()},
                         {"host", culprit.host},
                         {"batches", culprit.batches}});
  }
  return recurring;
}

std::vector<std::string> recurrence_sentences(const Exclusions& exclusions) {
  constexpr std::size_t most_named = 5;
  const Recurrence found = find_recurrence(exclusions);
  std::vector<std::string> sentences;
  for (const Culprit& culprit : found.culprits) {
    if (sentences.size() == most_named) break;
    std::string who = culprit.rank ? fmt::format("Rank {}", *culprit.rank) : "Ranks";
    if (!culprit.host.empty()) who += " on host " + printable(culprit.host);
    sentences.push_back(fmt::format("{} spoilt {} of the {} batches where one rank was at fault.",
                                    who, culprit.batches, found.single_rank_batches));
  }
  return sentences;
}

}  // namespace spikeguard::analysis
