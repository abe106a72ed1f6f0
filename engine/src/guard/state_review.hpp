#pragma once

#include <optional>
#include <string>

#include "decide/return_plan.hpp"
#include "experiment/diagnosis.hpp"
#include "experiment/growth.hpp"
#include "record/shared_record.hpp"
#include "recovery/restore_points.hpp"

namespace spikeguard {

/// The part of `recover` that minds the model's state. It looks at each restore point, holds
/// inquiries, sends the run back, and sets and lifts the cap. Calls that are not const are
/// collective, unless they say otherwise.
class StateReview {
 public:
  /// `experiments` are the passes spent on those so far.
  StateReview(Guard& guard, Communicator& communicator, detail::Adapter& adapter,
              const RestorePoints& points, const double& experiments);

  /// Before the first batch of a run that does not resume. It lets in again what returns in place
  /// have excluded, if those were made under another recipe.
  void begin_run();
  /// Before each batch. Local.
  void begin_batch(bool in_place);
  /// After each verdict. Local.
  void note_verdict(const Verdict& verdict);
  /// Whether the record covers this batch, or the guard only watches.
  bool follows() const { return follows_; }
  /// The run goes on from a state that was loaded. Local.
  void forget();

  /// The record was written by a run with other data or another recipe, and no longer holds.
  void part_from_record(const std::string& why);
  /// After a batch that was applied, and before its step. It may turn the verdict into a return.
  /// `trials` is null where the batch cannot be run again.
  void review(Verdict& verdict, Trials* trials);
  /// Whether that is sure to leave this batch's verdict and rate as they are.
  bool only_learns() const;
  /// A known batch has become much worse, so an inquiry begins now and not at the next look. Local.
  void inquire_at_once();
  /// The verdict on a state that has failed from one step to the next.
  Verdict after_sudden_damage(const Event& event, const std::string& why, Trials* trials,
                              double limit);
  /// The same for batches that were refused in a row and could not be taken apart. Empty if older
  /// weights or a return have shown that they are data.
  std::optional<Verdict> after_refusals(const Event& event, Trials* trials);

  Trials::Slot oldest_slot() const;
  std::optional<KnownBatch> known_batch() const;
  RecoverySummary summary() const;

 private:
  struct Known {
    double loss = 0;
    std::int64_t batch = 0;
  };

  /// -1 where a higher value is better.
  double value_sign() const;
  std::optional<double> value_to_follow(const Verdict& verdict) const;
  bool is_on_the_trail() const;
  void follow_trail(const Verdict& verdict);
  void keep_batches(const Verdict& verdict, Trials& trials, bool is_hardest);
  std::optional<Verdict> look(std::int64_t step, bool can_compare, bool is_in_trouble);
  std::optional<Verdict> go_on_inquiring(std::int64_t step, Trials& trials);
  double growth_since(const Progress::Point& point);
  std::optional<Verdict> review_the_start(std::int64_t step);
  bool finds_a_better_anchor(Trials& trials, double loss_of_anchor);
  bool is_of_the_data(const Event& event);
  void accept(std::int64_t step);
  void set_cap(std::optional<double> cap, const std::string& why);
  void take_back_exclusions(const std::string& why);
  void record_return(RecoveryLine line, Rollback& rollback);
  Event setback() const;
  std::optional<Verdict> go_back(const Damage& damage, Event event, const std::string& why,
                                 bool is_grave);
  std::string layer_that_moved_first(std::int64_t since);
  Trials::Slot anchor_slot() const;
  Trials::Slot oldest_trusted_slot() const;
  void tell(const std::string& text) const;

  Guard& guard_;
  Communicator& communicator_;
  detail::Adapter& adapter_;
  const RestorePoints& points_;
  const double& experiments_;
  Progress& progress_;
  SharedRecord& record_;

  std::int64_t batch_ = 0;
  bool follows_ = false;
  bool in_place_ = false;
  // Since the last return, the batches that a return in place would have to name.
  BatchSet trained_;
  BatchSet overflowed_;
  std::optional<Inquiry> inquiry_;
  bool inquiry_is_sudden_ = false;
  int worse_on_new_data_ = 0;
  std::optional<Known> known_;
  bool has_hard_batch_ = false;
  Growth growth_;
  std::string first_to_move_;
  bool has_told_of_budget_ = false;
};

}  // namespace spikeguard
