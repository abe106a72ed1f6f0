#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "spikeguard/verdict.hpp"

namespace spikeguard::cli {

/// Lightning's skip_batches.json counts micro-batches, from 0 in each epoch.
struct LightningImport {
  std::optional<std::string> file;
  std::int64_t epoch = 0;
  std::int64_t accumulate = 1;
  /// In micro-batches.
  std::optional<std::int64_t> epoch_length;

  /// The batches that hold the file's micro-batches, sorted and merged. Throws InputError.
  std::vector<BatchRange> batches() const;
};

}  // namespace spikeguard::cli
