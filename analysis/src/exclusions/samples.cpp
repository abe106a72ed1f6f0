// The samples that `recover` has dropped, as a table and as CSV.

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"

namespace spikeguard::analysis {
namespace {

// A sample with an index stands once, however many epochs have met it.
struct Dropped {
  DroppedSample sample;
  std::int64_t first_batch = 0;
  std::int64_t times = 1;
};

// By index, and those that have none after them, by batch.
std::vector<Dropped> find_dropped(const Exclusions& exclusions) {
  std::map<std::int64_t, Dropped> by_index;
  std::vector<Dropped> found;
  for (const RecoveryLine* line : exclusions.recoveries(RecoveryLine::Kind::samples)) {
    for (const DroppedSample& sample : line->samples) {
      if (!sample.index) {
        found.push_back({sample, line->batch});
        continue;
      }
      const auto [known, is_new] = by_index.try_emplace(*sample.index, sample, line->batch);
      if (!is_new) ++known->second.times;
    }
  }
  std::vector<Dropped> all;
  all.reserve(by_index.size() + found.size());
  for (const auto& [index, dropped] : by_index) all.push_back(dropped);
  all.insert(all.end(), found.begin(), found.end());
  return all;
}

}  // namespace

std::vector<BatchRange> dropped_ranges(const Exclusions& exclusions) {
  BatchSet indices;
  for (const std::int64_t index : exclusions.dropped_indices()) indices.insert({index, index});
  return indices.ranges();
}

Table sample_table(const Exclusions& exclusions) {
  Table table{.columns = {{"index", true},
                          {"times dropped", true},
                          {"loss", true},
                          {"first batch", true},
                          {"rank", true},
                          {"micro-batch", true},
                          {"place", true}}};
  for (const auto& [sample, batch, times] : find_dropped(exclusions)) {
    table.rows.push_back({sample.index ? std::to_string(*sample.index) : "-", std::to_string(times),
                          short_number(sample.loss), std::to_string(batch),
                          std::to_string(sample.rank), std::to_string(sample.micro_batch),
                          std::to_string(sample.place)});
  }
  return table;
}

std::string samples_csv(const Exclusions& exclusions) {
  std::string text = "index,times_dropped,loss,first_batch,rank,micro_batch,place\n";
  for (const auto& [sample, batch, times] : find_dropped(exclusions)) {
    text += fmt::format("{},{},{},{},{},{},{}\n", sample.index ? std::to_string(*sample.index) : "",
                        times, std::isnan(sample.loss) ? NAN : sample.loss, batch, sample.rank,
                        sample.micro_batch, sample.place);
  }
  return text;
}

}  // namespace spikeguard::analysis
