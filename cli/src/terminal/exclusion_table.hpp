#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "spikeguard/detail/record.hpp"
#include "terminal/table.hpp"

namespace spikeguard::cli {

/// A row for each line, and under it what else the line knows, such as where a NaN was born.
Table exclusion_table(const Exclusions& exclusions);

/// Why a line excludes its batches, in a few words: "loss spike", or a person's note.
std::string exclusion_reason(const ExclusionLine& line);

/// A sentence for each of the ranks and hosts that were at fault most often.
std::vector<std::string> recurrence_sentences(const Exclusions& exclusions);

std::uint64_t count_batches(const std::vector<BatchRange>& ranges);
/// "4 batches are excluded: 3-5, 12."
std::string exclusion_summary(const Exclusions& exclusions);

}  // namespace spikeguard::cli
