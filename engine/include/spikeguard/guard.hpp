#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/communicator.hpp"
#include "spikeguard/gradients.hpp"
#include "spikeguard/options.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// Where a run stands: the next batch to draw, and the steps applied so far.
struct Position {
  std::int64_t batch = 0;
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::int64_t batch_in_epoch = 0;

  bool operator==(const Position&) const = default;
};

/// One signal in the last batch. What was not measured is empty.
struct Reading {
  std::string signal;
  /// The all-rank value, with what was expected of it and its limit.
  std::optional<double> value;
  std::optional<double> expected;
  std::optional<double> limit;
  /// This rank's own value.
  std::optional<double> own_value;
};

/// What a check needs to know besides the observed values.
struct Attempt {
  /// Null where only observed values are judged.
  Gradients* gradients = nullptr;
  /// The caller can run the batch again. A non-finite value then gives `Verdict::retry`, once.
  bool can_retry = false;
  /// On that second attempt, where this rank saw the first NaN or infinity being born.
  std::string origin;
  /// A loss scaler is in use and can still back off, so a non-finite gradient under a finite loss
  /// is an overflow. The gradients must be unscaled already.
  bool scaler_can_back_off = false;
};

/// Judges each batch on every rank, agrees on one verdict and keeps the record. It knows no
/// framework: TorchGuard and the Python package carry out its verdicts.
///
/// Each batch ends in one call of `check`, or of `pass_over` if it is excluded. All collective
/// calls begin with the same all-reduce, so a rank that calls `end_of_data`, `fail` or `leave` is
/// heard in whichever of them the others are. Not thread-safe. The communicator must outlive it.
class Guard {
 public:
  /// Collective. Checks the options, compares them across ranks, and opens and locks the
  /// excluded-batches file. Throws InputError on every rank if any of that fails.
  Guard(Communicator& communicator, GuardOptions options);
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  const GuardOptions& options() const;
  const Position& position() const;
  bool is_excluded(std::int64_t batch) const;
  /// How many rollbacks are on record.
  int rollbacks() const;
  /// The loss, the gradient norm, then your signals by name.
  std::span<const Reading> readings() const;

  /// Adds one micro-batch's loss. A value with weight 0 is not looked at.
  void observe(double loss, double weight = 1);
  /// The same for a signal named in the options. Throws InputError for any other name.
  void observe(std::string_view signal, double value, double weight = 1);
  /// Says that the signals change on purpose with the next batch that is checked, as when a loss
  /// term is switched on. Their new levels are then learnt afresh. It is enough on one rank.
  void announce_change();
  /// Has the next check skip its batch on all ranks, as after running out of memory. What this rank
  /// has observed of it is forgotten. It is enough on one rank.
  void drop_batch(std::string_view reason);

  /// Collective; one all-reduce when all is well. Judges the batch, puts an exclusion on disk, and
  /// moves on to the next batch. If the verdict is `applied`, the gradients are ready to step on.
  /// Throws TrainingSpikeException for `raise`; the guard can be used further.
  Verdict check(const Attempt& attempt = {});
  /// Collective. Moves past an excluded batch, which the caller has drawn and dropped.
  Verdict pass_over();
  /// Collective. This rank has no more data, so the epoch ends on all ranks.
  Verdict end_of_data();
  /// Ends an epoch that the caller cuts short. All ranks must do so at the same batch.
  void end_epoch();

  /// Makes the next verdict say `Stop::requested` on every rank. Safe in a signal handler.
  void request_stop() noexcept;
  /// Collective. Call it before a collective of your own: it throws if a rank has failed.
  void meet();
  /// Collective. Throws RankFailure with this message on every rank. The batch is forgotten.
  [[noreturn]] void fail(std::string_view message);
  /// Collective. This rank's last call. Ranks that expected more from it throw RankFailure.
  void leave() noexcept;

  /// The positions of the checkpoints that a rollback may choose from; the same on every rank.
  /// Until it is called, the guard takes it that there are none.
  void set_restore_points(std::vector<std::int64_t> batches);

  /// This rank's position, detectors and skip budget, as versioned JSON text.
  std::string save() const;
  /// Why a checkpoint with this state does not fit the exclusions on record; empty if it does.
  std::optional<std::string> why_outdated(std::string_view state) const;
  /// Goes back to a saved state and keeps the present options. With the state of another rank or
  /// rank count, this rank's own detectors warm up again. Throws InputError and changes nothing if
  /// the state is damaged or outdated, or was saved under another data order.
  void load(std::string_view state);

 private:
  friend struct GuardInternals;
  class Impl;
  explicit Guard(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
