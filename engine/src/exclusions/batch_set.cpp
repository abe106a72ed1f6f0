#include "exclusions/batch_set.hpp"

#include <algorithm>
#include <iterator>

namespace spikeguard {

void BatchSet::insert(BatchRange range) {
  if (range.last < range.first) return;
  if (const auto before = range_around(range.first - 1)) range.first = before->first;
  auto next = last_by_first_.lower_bound(range.first);
  while (next != last_by_first_.end() && next->first - 1 <= range.last) {
    range.last = std::max(range.last, next->second);
    next = last_by_first_.erase(next);
  }
  last_by_first_.emplace_hint(next, range.first, range.last);
}

void BatchSet::erase_from(std::int64_t batch) {
  last_by_first_.erase(last_by_first_.lower_bound(batch), last_by_first_.end());
  if (const auto cut = range_around(batch)) last_by_first_[cut->first] = batch - 1;
}

std::optional<BatchRange> BatchSet::range_around(std::int64_t batch) const {
  const auto after = last_by_first_.upper_bound(batch);
  if (after == last_by_first_.begin()) return std::nullopt;
  const auto [first, last] = *std::prev(after);
  if (last < batch) return std::nullopt;
  return BatchRange{first, last};
}

std::vector<BatchRange> BatchSet::ranges() const {
  std::vector<BatchRange> all;
  all.reserve(last_by_first_.size());
  for (const auto& [first, last] : last_by_first_) all.push_back({first, last});
  return all;
}

}  // namespace spikeguard
