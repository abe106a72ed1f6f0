#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/options.hpp"
#include "spikeguard/verdict.hpp"

// A run's record of decisions, the excluded-batches file, for the tools that read or extend it.
namespace spikeguard {

/// A set of batch indices, stored as ranges: its cost does not depend on their length.
class BatchSet {
 public:
  void insert(BatchRange range);
  void erase(BatchRange range);

  bool empty() const { return last_by_first_.empty(); }
  /// The longest range in the set that holds `batch`.
  std::optional<BatchRange> range_around(std::int64_t batch) const;
  /// Sorted, with gaps between them.
  std::vector<BatchRange> ranges() const;
  /// The same, cut to `bounds`.
  std::vector<BatchRange> ranges_in(BatchRange bounds) const;

 private:
  std::map<std::int64_t, std::int64_t> last_by_first_;
};

/// The largest batch index that a line may hold. It leaves room to count on without overflow.
inline constexpr std::int64_t max_batch = std::int64_t{1} << 62;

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
  /// The loop draws its data with the generators that a skip puts back, so this one left them
  /// alone.
  bool keeps_generators = false;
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

/// Takes back whatever the lines above it exclude in a range.
struct IncludeLine {
  BatchRange range;
  std::string note;
};

struct DroppedSample {
  int rank = 0;
  std::int64_t micro_batch = 0;
  /// Its place among the micro-batch's `of` samples.
  std::int64_t place = 0;
  std::int64_t of = 0;
  /// In its dataset, where the loader can tell.
  std::optional<std::int64_t> index;
  double loss = 0;
};

/// What a return leaves behind where the data cannot be read again. An exclude line follows it.
struct InPlace {
  /// The batches since the restore point that were trained on, and that a loss scaler dropped.
  std::vector<BatchRange> trained;
  std::vector<BatchRange> overflowed;
  /// The highest learning rate that the run was set up with; 0 if that is not known.
  double given_rate = 0;
};

/// A decision under the option `recover`. It excludes no batch.
struct RecoveryLine {
  enum class Kind {
    /// These samples are left out of the batch.
    samples,
    /// The run went from `event.batch` back to `batch`, and goes on from there under `cap`.
    go_back,
    /// From this batch on, `cap` holds.
    cap,
    /// An experiment named a cause that changes nothing.
    finding,
    /// The run came as far as `batch` with no other decision than those above.
    reached,
  };

  Kind kind = Kind::finding;
  std::int64_t batch = 0;
  std::optional<Cause> cause = {};
  /// The trouble that led to a return or a finding.
  Event event = {};
  std::string note = {};

  std::optional<double> cap = {};
  int attempt = 1;
  /// The parameter whose size changed first.
  std::string layer = {};

  std::vector<DroppedSample> samples = {};
  int rank_count = 1;
  /// The share of its samples that a micro-batch keeps, on average over all ranks.
  double kept = 1;

  /// The loss at a few batches, by which a later run knows whether it is this one again.
  std::map<std::int64_t, double> trail = {};
  std::optional<InPlace> in_place = {};
};

/// How the note of a cap line ends if the run has found that the lines above are another run's.
inline constexpr std::string_view judged_anew = "all is judged anew";

using ExclusionLine = std::variant<SkipLine, ExcludeLine, RollbackLine, IncludeLine, RecoveryLine>;

/// Empty for a RecoveryLine.
BatchRange range_of(const ExclusionLine& line);

/// What the run on record kept of a batch that is excluded. A later run has to do the same to meet
/// the same random numbers and learning rates after it.
enum class Kept { nothing, generators, generators_and_schedule };

/// The lines of an excluded-batches file, and the history that they describe.
class Exclusions {
 public:
  /// A rollback supersedes the earlier skips and rollbacks that begin at or after its first batch.
  /// A return does so from where it goes back to. Both supersede recovery lines too.
  /// An include line supersedes the lines that it leaves with nothing to exclude.
  void add(ExclusionLine line);

  const std::vector<ExclusionLine>& lines() const { return lines_; }
  bool is_superseded(std::size_t line) const { return fates_[line] != Fate::in_force; }
  /// Whether it was an include line that superseded it, and not a rollback.
  bool is_taken_back(std::size_t line) const { return fates_[line] == Fate::taken_back; }
  /// What a line still excludes. Nothing, if it is superseded or an include line.
  std::vector<BatchRange> ranges_of(std::size_t line) const { return remaining_[line].ranges(); }

  bool contains(std::int64_t batch) const;
  /// Sorted, and merged where they touch.
  std::vector<BatchRange> ranges() const;
  /// The same, cut to `bounds`.
  std::vector<BatchRange> ranges_in(BatchRange bounds) const;
  /// What the exclude lines exclude, which no rollback can change.
  const BatchSet& by_hand() const { return by_hand_; }
  /// Whether an include line took the batch back, and no line has excluded it since.
  bool was_included(std::int64_t batch) const { return included_.range_around(batch).has_value(); }
  /// All that include lines took back, even if it was excluded again.
  const BatchSet& ever_included() const { return ever_included_; }
  /// The last batch before `batch` that is not excluded; negative if there is none.
  std::int64_t trained_before(std::int64_t batch) const;
  /// The first batch from `batch` on that is not excluded.
  std::int64_t trained_from(std::int64_t batch) const;
  /// The first skip line in force for this batch, or null. `add` invalidates pointers to lines.
  const SkipLine* skip_at(std::int64_t batch) const;
  Kept kept_of(std::int64_t batch) const;
  /// The rollbacks in force, in the order of their batches.
  std::vector<const RollbackLine*> rollbacks() const;
  /// The last of those, or null.
  const RollbackLine* last_rollback() const {
    return rollbacks_.empty() ? nullptr : &rollback_line(rollbacks_.back());
  }
  /// How many rollbacks and returns there were, superseded ones too.
  int rollback_count() const { return rollback_count_; }
  /// The product of the cuts in force, each for `lr_batches` batches after its range.
  double lr_scale(std::int64_t batch) const;

  /// The last recovery line of a kind that is in force at just this batch, or null.
  const RecoveryLine* recovery_at(RecoveryLine::Kind kind, std::int64_t batch) const;
  /// Those in force before a batch, in the order of their batches.
  std::vector<const RecoveryLine*> recoveries(RecoveryLine::Kind kind,
                                              std::int64_t before = max_batch) const;
  /// Every return and cap line in the order of the file, superseded ones too.
  std::vector<const RecoveryLine*> steering() const;
  std::optional<double> cap_at(std::int64_t batch) const;
  /// Before this batch, a run follows the lines in force and judges no state anew.
  std::int64_t covered_until() const;
  /// The dataset indices of the samples that are dropped, sorted and each once.
  std::vector<std::int64_t> dropped_indices() const;

 private:
  enum class Fate { in_force, abandoned, taken_back };
  // Indices into lines_, by the first batch of the line.
  using LinesByBatch = std::multimap<std::int64_t, std::size_t>;

  struct RollbackInForce {
    std::size_t line = 0;
    // Neither this nor an earlier rollback in force excludes a later batch.
    std::int64_t reach = 0;
  };

  void supersede_from(std::int64_t batch);
  void add_recovery(RecoveryLine line);
  void abandon_from(LinesByBatch& lines, std::int64_t batch);
  void abandon(std::size_t line);
  void take_back(BatchRange range);
  // Returns whether the line is left with nothing.
  bool take_from(std::size_t line, BatchRange range);
  const RollbackLine& rollback_line(const RollbackInForce& entry) const;
  std::optional<BatchRange> some_range_around(std::int64_t batch) const;

  std::vector<ExclusionLine> lines_;
  // For each line: what became of it, and what it still excludes.
  std::vector<Fate> fates_;
  std::vector<BatchSet> remaining_;
  // The skip lines and the exclude lines in force.
  LinesByBatch skips_;
  LinesByBatch excludes_;
  // The recovery lines in force, for each kind.
  std::array<LinesByBatch, 5> recoveries_;
  std::vector<std::size_t> steering_;
  // Ascending by first batch, since each supersedes those that begin no earlier.
  std::vector<RollbackInForce> rollbacks_;
  // Kept apart, so that a rollback never has to put back the ranges that outlive it.
  BatchSet by_guard_;
  BatchSet by_hand_;
  BatchSet included_;
  BatchSet ever_included_;
  int rollback_count_ = 0;
};

/// "sample 17, sample 40", or their places where the indices are not known. At most so many.
std::string name_samples(const RecoveryLine& line, std::size_t most);

/// What stood out and where, such as "loss spiked to 9 on rank 1, where 3 was expected".
std::string describe_trouble(const Event& event, std::string_view unit = "batch");

/// One flat object, as docs/formats/excluded-batches.md describes. Equal lines give equal dumps.
Json line_to_json(const ExclusionLine& line);
/// Ignores unknown fields. Throws InputError that names an unknown type, or a bad field.
ExclusionLine line_from_json(const Json& json);

inline constexpr std::array data_order_fields{
    std::pair{"seed", &DataOrder::seed},
    std::pair{"global_batch_size", &DataOrder::global_batch_size},
    std::pair{"data_size", &DataOrder::data_size}};

struct ExclusionRecord {
  DataOrder order;
  Exclusions exclusions;
  /// For the user, such as that a torn last line was left out.
  std::vector<std::string> warnings;
};

inline constexpr std::string_view exclusion_file_name = "excluded_batches.jsonl";

/// `path` itself, or the excluded-batches file in it if it is a folder.
std::filesystem::path exclusion_path(const std::filesystem::path& path);

/// Reads a file without locking or changing it. Throws InputError that names the file and line.
ExclusionRecord read_exclusions(const std::filesystem::path& file);

/// How many batches some ranges hold, which must not overlap.
std::uint64_t count_batches(const std::vector<BatchRange>& ranges);

/// Past this, a JSON reader that holds numbers as doubles would change an index.
inline constexpr std::int64_t max_batch_by_hand = (std::int64_t{1} << 53) - 1;

/// Where a run starts whose newest checkpoint does not fit its record. Checkpoints are given by
/// their batch, and an empty one is the beginning of the run.
struct Setback {
  std::int64_t newest = 0;
  std::optional<std::int64_t> start;
  /// Without the lines that were just added, and with the opposite lines after them.
  std::optional<std::int64_t> start_before;
  std::optional<std::int64_t> start_if_reversed;
};

struct ExtendedRecord {
  std::filesystem::path file;
  bool is_new = false;
  /// All that the file now excludes.
  Exclusions exclusions;
  /// The batches that were excluded and are not any more, or the reverse.
  std::vector<BatchRange> changed;
  std::size_t lines_added = 0;
  /// Empty if no line was added, or the run has no checkpoints or can go on from its newest.
  std::optional<Setback> setback;
};

/// `spikeguard exclude` and `spikeguard.exclude`: appends those lines whose ranges are not excluded
/// by hand already. A `path` that is not there becomes a run's folder, unless it ends like a JSON
/// file's name. `warn` gets the file's warnings. Throws InputError, having added nothing, for a bad
/// path or index, or a file that is locked or damaged.
ExtendedRecord exclude_by_hand(const std::filesystem::path& path,
                               const std::vector<ExcludeLine>& wanted,
                               const std::function<void(const std::string&)>& warn);

/// `spikeguard include` and `spikeguard.include`: appends a line for each part of `wanted` that is
/// excluded. Throws as `exclude_by_hand` does, and also if there is no such file.
ExtendedRecord include_by_hand(const std::filesystem::path& path,
                               const std::vector<BatchRange>& wanted, const std::string& note,
                               const std::function<void(const std::string&)>& warn);

}  // namespace spikeguard
