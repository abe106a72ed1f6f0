#include "analysis/series.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::analysis {

void Series::set_steps(std::vector<std::int64_t> all_steps) {
  steps = std::move(all_steps);
  restarts.clear();
  for (std::size_t row = 1; row < steps.size(); ++row) {
    if (steps[row] < steps[row - 1]) restarts.push_back(row);
  }
}

int Series::ranks() const {
  std::size_t most = 1;
  for (const SignalSeries& signal : signals) most = std::max(most, signal.ranks.size());
  return static_cast<int>(most);
}

bool Series::restarts_at(std::size_t row) const {
  return std::binary_search(restarts.begin(), restarts.end(), row);
}

void Series::check() const {
  std::set<std::string> names;
  for (const SignalSeries& signal : signals) {
    if (!names.insert(signal.name).second) {
      throw InputError(fmt::format("the signal '{}' is given twice", excerpt(signal.name)));
    }
    const auto check_length = [&](const Column& column) {
      if (column.size() == rows()) return;
      throw InputError(fmt::format("'{}' has {} values for {} steps", excerpt(signal.name),
                                   column.size(), rows()));
    };
    check_length(signal.values);
    std::ranges::for_each(signal.ranks, check_length);
  }
}

}  // namespace spikeguard::analysis
