#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/output.hpp"
#include "spikeguard/detail/record.hpp"

// What `exclude` and `include` add to an excluded-batches file, and what `inspect` shows of one.

namespace spikeguard::analysis {

/// Reads "7", "3-5" or a list such as "3-5,7". Throws InputError.
std::vector<BatchRange> parse_ranges(std::string_view text);

/// Lightning's skip_batches.json counts micro-batches, from 0 in each epoch.
struct LightningImport {
  std::optional<std::string> file;
  std::int64_t epoch = 0;
  std::int64_t accumulate = 1;
  /// In micro-batches.
  std::optional<std::int64_t> epoch_length;
};

/// The lines for some words of ranges, then for Lightning's list if there is one. Throws
/// InputError.
std::vector<ExcludeLine> lines_to_exclude(const std::vector<std::string>& words,
                                          const LightningImport& lightning,
                                          const std::string& note);

/// Reads an excluded-batches file, or a run folder's, and tells its warnings. Throws InputError.
ExclusionRecord read_record(const std::filesystem::path& path, const Notify& warn);

/// The object that `inspect --json` prints. Throws InputError if it would list too many batches.
Json record_json(const ExclusionRecord& record);
/// A row for each line, and under it what else the line knows, such as where a NaN was born.
Table exclusion_table(const Exclusions& exclusions);
/// "4 batches are excluded: 3-5, 12."
std::string exclusion_summary(const Exclusions& exclusions);
/// What `include` did, or that it found nothing to do.
std::string inclusion_sentence(const ExtendedRecord& done);
/// Where the run at `path` will start after `exclude` or `include`, and how to undo that. Empty if
/// it is not set back.
std::optional<std::string> setback_note(const std::filesystem::path& path,
                                        const ExtendedRecord& done);
/// A sentence for each of the ranks and hosts that were at fault most often.
std::vector<std::string> recurrence_sentences(const Exclusions& exclusions);
Json recurrence_json(const Exclusions& exclusions);
/// A row for each rank that was alone at fault in any batch, most first.
Table rank_table(const Exclusions& exclusions);
/// The indices of the dropped samples that have one.
std::vector<BatchRange> dropped_ranges(const Exclusions& exclusions);
/// A row for each sample that is dropped. The CSV holds nothing but numbers.
Table sample_table(const Exclusions& exclusions);
std::string samples_csv(const Exclusions& exclusions);

/// Why a line excludes its batches, in a few words: "loss spike", or a person's note.
std::string exclusion_reason(const ExclusionLine& line);
/// The event behind a line; null for a range that was excluded without one.
const Event* event_of(const ExclusionLine& line);

}  // namespace spikeguard::analysis
