#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "spikeguard/verdict.hpp"

namespace example {

/// The faults of `--inject`, as bits. They travel in the micro-batch, so evidence holds them too.
// NOLINTNEXTLINE(performance-enum-size): they are stored in a tensor of int64
enum Fault : std::uint64_t {
  garbage = 1U << 0U,
  nan_loss = 1U << 1U,
  nan_grad = 1U << 2U,
  bad_update = 1U << 3U,
  transient = 1U << 4U,
};

struct Drill {
  Fault fault = garbage;
  spikeguard::BatchRange batches;
  std::optional<int> rank;
};

/// Reads KIND@BATCH[-LAST][:RANK]. Throws InputError.
Drill parse_drill(const std::string& text, int ranks);

std::uint64_t faults_at(const std::vector<Drill>& drills, std::int64_t batch, int rank);

}  // namespace example
