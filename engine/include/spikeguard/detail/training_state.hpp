#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/scan.hpp"

// The part of an adapter that saves and restores. It splits a run's state into tensors, which are
// moved piece by piece, and an outline of a few kilobytes that holds everything else.
namespace spikeguard::detail {

/// `rest` leaves out the parameters and the optimizers' state, and `trained` is only those.
enum class Scope { all, rest, trained };

/// A tensor's elements are stored side by side, in row-major order.
struct StoredTensor {
  std::string name;
  /// PyTorch's name without "torch.", such as "bfloat16".
  std::string type;
  std::vector<std::int64_t> shape;
  std::uint64_t bytes = 0;
  /// A parameter or optimizer state.
  bool is_trained = false;
  /// Its names among the model's weights, if it is one of them. A tied weight has several.
  std::vector<std::string> weight_names;
  /// For a shard whose place is known: the shape of the whole, and where in it this begins.
  std::vector<std::int64_t> whole_shape;
  std::vector<std::int64_t> offsets;
};

/// This rank's live state, which must not change while this exists. No call is collective.
class StateSource {
 public:
  StateSource() = default;
  StateSource(const StateSource&) = delete;
  StateSource& operator=(const StateSource&) = delete;
  virtual ~StateSource() = default;

  virtual std::vector<StoredTensor> tensors() = 0;
  /// Empty for Scope::trained.
  virtual std::string outline() = 0;
  /// A tensor's pieces are asked for in order.
  virtual void read(std::size_t tensor, std::uint64_t offset, std::span<char> bytes) = 0;
};

/// Takes the tensors of a StateSource back, into the live ones where there are such.
class StateTarget {
 public:
  StateTarget() = default;
  StateTarget(const StateTarget&) = delete;
  StateTarget& operator=(const StateTarget&) = delete;
  virtual ~StateTarget() = default;

  virtual void write(std::size_t tensor, std::uint64_t offset, std::string_view bytes) = 0;
  /// Collective. Puts the rest in place, and checks that all of it has arrived there.
  virtual void finish() = 0;
};

/// Who saved a state. After a change of rank count, a rank is given an old rank's.
struct Origin {
  int rank = 0;
  int rank_count = 1;
};

/// An adapter's part of a checkpoint of format version 1.
struct WholeState {
  std::string shared;
  std::string own;
};

/// A collective call fails through `GuardedRun::or_fail_together`, or on all ranks.
class TrainingState {
 public:
  TrainingState() = default;
  TrainingState(const TrainingState&) = delete;
  TrainingState& operator=(const TrainingState&) = delete;
  virtual ~TrainingState() = default;

  /// Collective. It refuses by name what would not load again.
  virtual std::unique_ptr<StateSource> begin_save(Scope scope) = 0;
  /// Collective. It refuses by name what does not fit this run, before any tensor is changed.
  virtual std::unique_ptr<StateTarget> begin_load(std::string_view outline, Origin origin) = 0;
  virtual void load_whole(const WholeState& state, Origin origin) = 0;

  /// Collective. The host memory that a snapshot of this rank would take now.
  virtual std::uint64_t prepare_snapshot(Scope scope) = 0;
  /// Follows it, and copies into the memory that `slot` has from last time. True if it has seen
  /// that all parameters and optimizer state are finite. Throws std::bad_alloc.
  virtual bool take_snapshot(int slot) = 0;
  /// Collective. `in_place` leaves alone the place in the data, the generators, the schedulers and
  /// the parameter groups with their options.
  virtual void load_snapshot(int slot, bool in_place) = 0;
  virtual void free_snapshot(int slot) = 0;

  /// The numbers that the optimizers were set up with, by a name such as "lr of group 0".
  virtual std::map<std::string, double> settings() = 0;
  /// False if it cannot make the run go on as if it had been given this value.
  virtual bool change_setting(const std::string& name, double value) = 0;
};

/// Copies tensors in host memory, and returns whether all that it copied is finite. Each piece is
/// scanned and copied while it is in the cache, so both cost about as much as the copy alone.
bool copy_and_scan(std::span<const TensorView> from, std::span<const TensorView> to, int threads);

/// Checksums of the values in a loader's first items of an epoch, for each item. Whether `now`
/// shows other samples than `then`, and not just the same ones under other random changes.
bool are_other_samples(const std::vector<std::vector<std::uint32_t>>& then,
                       const std::vector<std::vector<std::uint32_t>>& now);
std::uint32_t checksum(std::string_view bytes, std::uint32_t of_earlier_bytes = 0);

}  // namespace spikeguard::detail
