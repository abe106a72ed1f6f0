#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recovery/checkpoint_folder.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// What a rank gets back from a checkpoint.
struct Restored {
  /// What rank 0 saved for all.
  std::string shared;
  /// What this rank saved; after a change of rank count, what one of the old ranks did.
  std::string own;
  int rank_count = 1;
};

/// A run's checkpoints, in the folder `checkpoints` of the guard's directory on rank 0's host. It
/// stores the guard's state beside an adapter's bytes, and tells the guard where it can roll back
/// to. All calls but `due` are collective, and throw on all ranks or on none.
class Checkpoints {
 public:
  /// `every` counts steps; 0 is never. Throws InputError for a bad option.
  Checkpoints(Guard& guard, Communicator& communicator, std::int64_t every, int keep = 3,
              Files& files = real_files());

  /// Whether to save before the next batch is drawn: at the start, then every `every` steps.
  bool due() const;
  /// Only rank 0's `shared` is used. If any rank's weights are not finite, it saves nothing and
  /// returns false, and the guard's next check deals with them.
  bool save(std::string_view shared, std::string_view own, bool weights_finite = true);

  /// Moves the guard to the newest checkpoint that is whole and fits the exclusions. Empty if the
  /// run starts from the beginning. Throws InputError if only damaged ones are left.
  std::optional<Restored> resume();
  /// The same for the checkpoint that a verdict names, or an older one if that is damaged.
  Restored roll_back(const Rollback& rollback);
  /// The same for the newest checkpoint at or before `batch`, changing no file.
  std::optional<Restored> load_before(std::int64_t batch);

 private:
  void prune();
  void set_points(std::vector<std::int64_t> points);

  Guard& guard_;
  Communicator& communicator_;
  std::int64_t every_;
  int keep_;
  // On rank 0, where there is a directory.
  std::optional<CheckpointFolder> folder_;
  // The checkpoints of the present history, ascending.
  std::vector<std::int64_t> points_;
  std::optional<std::int64_t> saved_step_;
};

}  // namespace spikeguard
