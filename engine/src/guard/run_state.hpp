#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "guard/guard_internals.hpp"
#include "guard/recovery.hpp"
#include "guard/state_scan.hpp"
#include "record/batch_log.hpp"
#include "record/status_file.hpp"
#include "recovery/restore_points.hpp"
#include "spikeguard/detail/adapter.hpp"

// What the parts of a GuardedRun share: its loop, its step and its saves.
namespace spikeguard::detail {

struct GuardedRun::State {
  State(Communicator& given_communicator, Adapter& given_adapter, GuardOptions options,
        const RunSettings& given_settings)
      : communicator(given_communicator),
        adapter(given_adapter),
        settings(given_settings),
        owned_guard(GuardInternals::make(communicator, std::move(options), real_files())),
        guard(*owned_guard),
        scan([this](Scanned scanned) { return adapter.non_finite_tensors(scanned); }),
        points(guard, communicator, adapter.state(), scan, settings,
               GuardInternals::record(guard).files()),
        log(guard, communicator, settings.tensorboard, settings.log_ranks),
        status(guard, communicator, points.are_on()) {
    // By the time of a check, the batch's own forward pass may have spoilt the live buffers.
    GuardInternals::scan_state_with(guard,
                                    [this] { return scan.first_fault(Scanned::remembered); });
  }

  Verdict judge(GuardedRun& run, const std::function<Verdict()>& decide);
  Verdict judge_observed(GuardedRun& run, BatchRunner* rerun);
  Verdict check(GuardedRun& run, std::span<const Observation> observations, Attempt attempt,
                Ruling ruling);
  Verdict check_observed(GuardedRun& run, Attempt attempt, const Ruling& ruling);
  void tally(GuardedRun& run);
  Verdict run_and_check(GuardedRun& run, const Pass& pass, bool may_retry, const Ruling& ruling);
  std::string origin_for_all(const std::string& own);
  void undo(bool keeps_generators = false);
  void carry_out(const Verdict& verdict);
  void require_same_step(const Verdict& verdict) const;
  void roll_back(const Rollback& rollback);
  void go_back_in_place(const Verdict& verdict);
  void begin_recovering();
  void prepare_recovery();
  void forget_what_was_loaded_over();
  void take_due_snapshot();
  void take_due_points();
  void end_data(Cursor::Drawn drawn);
  bool wants_last_checkpoint(const Position& position) const;
  bool save_checkpoint(const RestorePoints::Place& place);
  void note_ending(const Verdict& verdict);
  void refuse_endless_range() const;
  void note_rate(const Verdict& verdict);
  void note_loaded_state();
  void settle_exemptions();
  void raise_for_state(const std::string& fault);
  bool goes_back_in_place() const { return recovery && !(batch_is_open && can_reread); }
  const Exclusions& record() const { return GuardInternals::record(guard).exclusions(); }

  Communicator& communicator;
  Adapter& adapter;
  const RunSettings settings;
  std::unique_ptr<Guard> owned_guard;
  Guard& guard;
  StateScan scan;
  RestorePoints points;
  BatchLog log;
  StatusFile status;
  std::optional<Recovery> recovery;

  // Nothing was trained, saved or resumed yet, so the user may still be loading weights.
  bool is_fresh = true;
  // Why the last restore point was refused, until a check or a load has dealt with it.
  std::optional<std::string> unanswered_fault;

  // The epochs that `next_epoch` and `begin_loop` last stood at.
  std::optional<std::int64_t> counted_epoch;
  std::optional<std::int64_t> loop_epoch;
  Verdict ending;
  bool stopped = false;
  bool saves_at_stop = false;
  bool stop_is_saved = false;
  // From a rollback until the run goes on from there.
  bool rolled_back = false;

  std::int64_t passed_in_a_row = 0;
  bool batch_is_open = false;
  // The open batch came from a cursor that can go back.
  bool can_reread = false;
  bool has_begun_recovering = false;
  // A batch that is not opened returns to the buffers as the batch before it left them. So once
  // there has been one, they are remembered after each batch.
  bool judges_unopened_batches = false;
  double loss_weight = 0;

  // The next verdict is followed by the guard's own step.
  bool will_step = false;
  // Only a batch's first pass is tallied.
  enum class NextTally { none, only_clips, may_step };
  NextTally next_tally = NextTally::none;
  // The `lr_scale` at which a device has stepped ahead of the verdict in hand.
  std::optional<double> stepped_ahead;
};

}  // namespace spikeguard::detail
