#include "analysis/recurrence.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

namespace spikeguard::analysis {

const Event* event_of(const ExclusionLine& line) {
  const Event* event = nullptr;
  if (const auto* skip = std::get_if<SkipLine>(&line)) event = &skip->event;
  if (const auto* rollback = std::get_if<RollbackLine>(&line)) event = &rollback->event;
  return event != nullptr && !event->signal.empty() ? event : nullptr;
}

Recurrence find_recurrence(const Exclusions& exclusions) {
  using Batches = std::set<std::int64_t>;
  Batches all;
  std::map<std::string, std::map<int, Batches>> by_host;
  for (const ExclusionLine& line : exclusions.lines()) {
    const Event* event = event_of(line);
    const auto* skip = std::get_if<SkipLine>(&line);
    if (event == nullptr || event->ranks.size() != 1) continue;
    // In a job of one rank, that rank is no clue.
    if (skip != nullptr ? skip->rank_count == 1 : event->host.empty()) continue;
    all.insert(event->batch);
    by_host[event->host][event->ranks.front()].insert(event->batch);
  }

  Recurrence found{.single_rank_batches = all.size()};
  for (const auto& [host, ranks] : by_host) {
    Batches of_host;
    for (const auto& [rank, batches] : ranks) {
      of_host.insert(batches.begin(), batches.end());
      found.suspects.push_back({rank, host, batches.size()});
    }
    if (ranks.size() > 1 && !host.empty()) found.suspects.push_back({{}, host, of_host.size()});
  }
  std::erase_if(found.suspects, [](const Suspect& suspect) { return suspect.batches < 2; });
  std::ranges::stable_sort(found.suspects, std::greater{}, &Suspect::batches);
  return found;
}

}  // namespace spikeguard::analysis
