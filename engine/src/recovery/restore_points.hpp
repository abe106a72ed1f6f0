#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "guard/state_scan.hpp"
#include "recovery/checkpoints.hpp"
#include "recovery/given_settings.hpp"
#include "recovery/snapshots.hpp"

namespace spikeguard {

/// All the places that a run can go back to, on disk and in memory. It keeps state that is not
/// finite out of them, and tells the guard where they are. Calls that are not const are collective,
/// and throw on all ranks or on none.
class RestorePoints {
 public:
  /// Asks nothing of `state` yet. Throws InputError for a bad setting.
  RestorePoints(Guard& guard, Communicator& communicator, detail::TrainingState& state,
                StateScan& scan, const detail::RunSettings& settings, Files& files);

  /// Notes the optimizers' settings. If `resumes`, loads the newest usable checkpoint, or is false.
  bool start(bool resumes);
  bool has_passed_over() const { return checkpoints_.has_passed_over(); }

  /// Whether the policy will have any to roll back to.
  bool are_on() const { return counts_checkpoints_ || snapshots_.are_on(); }
  const Snapshots& snapshots() const { return snapshots_; }
  /// The newest point at or before a batch, or else the oldest that there is.
  std::optional<std::int64_t> nearest(std::int64_t batch, bool in_memory) const;

  bool checkpoint_due() const { return checkpoints_.due(); }
  bool snapshot_due() const { return snapshots_.due(); }
  /// These return words for a tensor that is not finite. They have then stored nothing, and the
  /// guard's next check deals with it.
  std::optional<std::string> take_snapshot();
  std::optional<std::string> save_checkpoint() { return save_checkpoint(here()); }

  /// The guard's own state, as it was at some moment since the last batch.
  struct Place {
    Position position;
    std::string guard_state;
  };
  Place here() const { return {guard_.position(), guard_.save()}; }
  bool has_checkpoint_at(const Position& position) const { return checkpoints_.holds(position); }
  std::optional<std::string> save_checkpoint(const Place& place);
  /// Until the last checkpoint is complete.
  void wait();
  /// The same, where another error is on its way. A failure is only told.
  void wait_or_tell();

  /// To the point that a verdict names, or an older one if that is damaged. `in_place` needs a
  /// snapshot.
  void roll_back(const Rollback& rollback, bool in_place = false);
  /// Marks what was changed since that rollback as meant to stay.
  void keep_changes();
  bool has_kept_changes() const { return kept_.has_value(); }
  /// Undoes what was changed since `keep_changes`, or else since the rollback.
  void undo_changes();
  /// The guard was given a state from elsewhere. Local.
  void start_again();

 private:
  void refuse(std::string_view what, const std::string& fault);
  void follow_up(const std::string& guard_state);
  std::vector<std::string> trained_fingerprints();
  void publish();

  Guard& guard_;
  Communicator& communicator_;
  detail::TrainingState& state_;
  StateScan& scan_;
  bool counts_checkpoints_;
  GivenSettings given_;
  Checkpoints checkpoints_;
  Snapshots snapshots_;
  // The guard's state in the checkpoint that was loaded last. Empty if that was a snapshot.
  std::optional<std::string> loaded_checkpoint_;
  // The fingerprints of the parameters and optimizer state at `keep_changes`.
  std::optional<std::vector<std::string>> kept_;
};

}  // namespace spikeguard
