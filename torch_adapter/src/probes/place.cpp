#include "probes/place.hpp"

#include <algorithm>

namespace spikeguard::probes {

void Timeline::mark(std::uint64_t first_node, std::string_view op, const Place& place) {
  // Far more than any one graph has, yet a scope that lasts a whole run stays bounded.
  constexpr std::size_t capacity = 1 << 18;
  if (!entries_.empty() && entries_.back().first_node == first_node) entries_.pop_back();
  if (entries_.size() == capacity) entries_.pop_front();
  entries_.push_back({first_node, std::string(op), place});
}

const Timeline::Entry* Timeline::find(std::uint64_t node) const {
  const auto later = std::ranges::upper_bound(entries_, node, {}, &Entry::first_node);
  return later == entries_.begin() ? nullptr : &*std::prev(later);
}

}  // namespace spikeguard::probes
