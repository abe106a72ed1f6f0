#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recovery/checkpoint_folder.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {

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
  /// Only rank 0's `shared` is used. `fault` says what is not finite, and is the same on every
  /// rank. With one, it saves nothing and returns false, and the guard's next check deals with it.
  bool save(std::string_view shared, std::string_view own,
            const std::optional<std::string>& fault = {});

  /// Moves the guard to the newest checkpoint that is whole and fits the exclusions. Empty if the
  /// run starts from the beginning. Throws InputError if only damaged ones are left.
  std::optional<detail::SavedState> resume();
  /// The same for the checkpoint that a verdict names, or an older one if that is damaged.
  detail::SavedState roll_back(const Rollback& rollback);

 private:
  // The newest usable checkpoint at or before `batch`.
  std::optional<detail::SavedState> load_before(std::int64_t batch);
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

/// Stores a refused batch in a checkpoint's container, keeps the latest `keep`, and returns the
/// file.
std::filesystem::path write_evidence(const std::filesystem::path& directory, std::int64_t batch,
                                     std::string_view bytes, int keep);

}  // namespace spikeguard
