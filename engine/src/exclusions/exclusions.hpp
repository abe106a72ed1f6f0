#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "spikeguard/options.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// A value that one detector flagged.
struct FlaggedValue {
  std::string signal;
  /// Empty for the detector on the all-rank mean.
  std::optional<int> rank;
  double value = 0;
};

/// One batch that the guard refused.
struct SkipLine {
  /// The event that decided it. Its `batch` is the one excluded.
  Event event;
  std::int64_t epoch = 0;
  std::int64_t batch_in_epoch = 0;
  int rank_count = 1;
  /// All that the detectors learn from this batch, in the live run and in every later one.
  std::vector<FlaggedValue> flags;
};

/// A range excluded by `lookback` or by hand.
struct ExcludeLine {
  BatchRange range;
  std::string note;
};

struct RollbackLine {
  Rollback rollback;
  /// The event that caused it.
  Event event;
};

using ExclusionLine = std::variant<SkipLine, ExcludeLine, RollbackLine>;

BatchRange range_of(const ExclusionLine& line);

/// The lines of an excluded-batches file, and the history that they describe.
class Exclusions {
 public:
  /// A rollback supersedes the earlier skips and rollbacks that begin at or after its first batch.
  void add(ExclusionLine line);

  const std::vector<ExclusionLine>& lines() const { return lines_; }
  bool is_superseded(std::size_t line) const { return superseded_[line]; }

  bool contains(std::int64_t batch) const;
  /// Sorted, and merged where they touch.
  std::vector<BatchRange> ranges() const;
  /// The last batch before `batch` that is not excluded; negative if there is none.
  std::int64_t trained_before(std::int64_t batch) const;
  /// The skip line in force for this batch, or null.
  const SkipLine* skip_at(std::int64_t batch) const;
  /// The rollbacks in force, in the order of their batches.
  std::vector<const RollbackLine*> rollbacks() const;
  /// How many rollbacks there were, superseded ones too.
  int rollback_count() const { return rollback_count_; }
  double lr_scale(std::int64_t batch) const;

 private:
  void cover(BatchRange range);
  void supersede_from(std::int64_t batch);

  std::vector<ExclusionLine> lines_;
  std::vector<bool> superseded_;
  // Lines in force by their first batch, as indices into lines_.
  std::multimap<std::int64_t, std::size_t> skips_;
  std::multimap<std::int64_t, std::size_t> rollbacks_;
  std::multimap<std::int64_t, std::size_t> by_hand_;
  // First to last batch, with gaps between the entries.
  std::map<std::int64_t, std::int64_t> covered_;
  int rollback_count_ = 0;
};

}  // namespace spikeguard
