#include "experiment/growth.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace spikeguard {

void Growth::note(std::int64_t batch, Sizes sizes, const std::vector<std::int64_t>& kept) {
  std::erase_if(sizes_,
                [&](const auto& each) { return std::ranges::count(kept, each.first) == 0; });
  for (const detail::WeightSize& each : sizes) {
    if (each.norm == 0) begun_at_zero_.insert(each.name);
  }
  sizes_[batch] = std::move(sizes);
}

const Growth::Sizes& Growth::at(std::int64_t batch) const {
  static const Sizes none;
  const auto found = sizes_.find(batch);
  return found == sizes_.end() ? none : found->second;
}

double Growth::between(std::int64_t earlier, std::int64_t later) const {
  const Sizes& then = at(earlier);
  const Sizes& now = at(later);
  std::vector<std::pair<double, std::int64_t>> factors;
  std::int64_t elements = 0;
  for (std::size_t i = 0; i < then.size() && then.size() == now.size(); ++i) {
    const double factor = std::log(now[i].norm / then[i].norm);
    if (!std::isfinite(factor) || begun_at_zero_.contains(then[i].name)) continue;
    factors.emplace_back(factor, then[i].elements);
    elements += then[i].elements;
  }
  std::ranges::sort(factors);
  std::int64_t passed = 0;
  for (const auto& [factor, count] : factors) {
    passed += count;
    if (2 * passed >= elements) return factor;
  }
  return 0;
}

std::string Growth::most_changed(std::int64_t earlier, const Sizes& now, double factor) const {
  const Sizes& then = at(earlier);
  if (then.size() != now.size()) return {};
  double squares = 0;
  double elements = 0;
  for (const detail::WeightSize& each : then) {
    squares += each.norm * each.norm;
    elements += static_cast<double>(each.elements);
  }
  std::string name;
  double largest = std::log(factor);
  for (std::size_t i = 0; i < then.size(); ++i) {
    // A bias that began at 0 would otherwise always be the first.
    const double floor = std::sqrt(squares / elements * static_cast<double>(then[i].elements));
    double change = std::abs(std::log((now[i].norm + floor) / (then[i].norm + floor)));
    if (!std::isfinite(now[i].norm)) change = std::numeric_limits<double>::infinity();
    if (!(change > largest)) continue;
    largest = change;
    name = then[i].name;
  }
  return name;
}

}  // namespace spikeguard
