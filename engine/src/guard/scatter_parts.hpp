#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "spikeguard/communicator.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {

/// The length of each of rank 0's parts, on every rank. Collective. Throws Error on every rank
/// unless there is one part per rank.
inline std::vector<std::size_t> share_part_lengths(Communicator& communicator,
                                                   const std::vector<std::string>& parts) {
  const auto ranks = static_cast<std::size_t>(communicator.size());
  std::vector<double> values(ranks + 1);  // the lengths, then their count
  if (communicator.rank() == 0) {
    for (std::size_t i = 0; i < ranks && i < parts.size(); ++i) {
      values[i] = static_cast<double>(parts[i].size());
    }
    values.back() = static_cast<double>(parts.size());
  }
  communicator.sum(values);
  const auto count = static_cast<std::size_t>(values.back());
  if (count != ranks) {
    throw Error("scatter needs one part for each of " + std::to_string(ranks) +
                " ranks, but rank 0 has " + std::to_string(count));
  }
  return {values.begin(), values.end() - 1};
}

}  // namespace spikeguard
