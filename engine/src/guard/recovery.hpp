#pragma once

#include <functional>
#include <optional>

#include "decide/sequence.hpp"
#include "guard/state_review.hpp"

namespace spikeguard {

/// The option `recover`, one batch at a time: it runs the pass, has it checked, experiments where
/// the check finds trouble, and records what it decides. The run carries the verdict out.
class Recovery {
 public:
  /// Checks the gradients as they are, with these values. `origin` is that of an `Attempt`.
  using Check = std::function<Verdict(std::span<const detail::Observation>,
                                      const std::string& origin, const Ruling&)>;

  /// `tally` is called between a batch's first pass and the taking of its values.
  Recovery(detail::GuardedRun& run, Communicator& communicator, detail::Adapter& adapter,
           const RestorePoints& points, Check check, std::function<void()> tally);

  /// Collective. Before the first batch of a run that does not resume.
  void begin_run() { review_.begin_run(); }
  /// Local. Before each `judge`, with whether a return from there would be in place.
  void begin_batch(bool in_place) { review_.begin_batch(in_place); }
  /// Collective. A verdict that gives up has the action `raise`, and is not thrown yet.
  Verdict judge(detail::BatchRunner& batch, bool may_probe);
  /// The same for a batch that the caller has run, and that `check` judges. `rerun` can at most
  /// run it forward again, and may be null.
  Verdict judge_untried(const std::function<Verdict(const Ruling&)>& check,
                        detail::BatchRunner* rerun);
  /// Narrows a forecast to what calls for no experiment and no review. False if one is due. Local.
  bool foresee(detail::Forecast& forecast) const;
  /// Says once what is left out where there is no function to run. Local.
  void tell_of_no_trials();
  /// What the last `judge` has trained on.
  const Plan& plan() const { return plan_; }

  /// What the cap makes of the present learning rates. These four are local.
  double lr_scale(std::int64_t batch) const;
  void learn_rate(std::int64_t batch);
  /// The run goes on from a state that was loaded.
  void note_load(bool is_resume);
  /// Marks how far the run has come, and sums up.
  void finish();
  RecoverySummary summary() const;

 private:
  const Exclusions& record() const;
  Plan plan_on_record(Trials& trials, Ruling& ruling);
  double own_limit(const Trials& trials) const;
  double gross_loss() const;
  Verdict check(Trials& trials, Ruling ruling, bool asks);
  Diagnosis experiment(Trials& trials, const Ruling& ruling, bool may_probe);
  bool drop(Trials& trials, Diagnosis& diagnosis, std::optional<RecoveryLine>& line);
  std::optional<Verdict> return_for_weights();
  void inquire_if_it_lasts(const Verdict& verdict);
  void note_finding(const Diagnosis& diagnosis);
  void note_samples(const RecoveryLine& line, Event event);
  void conclude(Verdict& verdict, Trials* trials);
  void tell(const std::string& text) const;

  detail::GuardedRun& run_;
  Guard& guard_;
  Communicator& communicator_;
  detail::Adapter& adapter_;
  Check check_;
  std::function<void()> tally_;
  Progress& progress_;
  double experiments_ = 0;
  StateReview review_;

  Plan plan_;
  double credit_;
  // The highest loss that experiments have shown to be data.
  double borne_loss_ = -std::numeric_limits<double>::infinity();
  bool doubts_a_rank_ = false;
  int refused_in_a_row_ = 0;
  int high_in_a_row_ = 0;
  std::int64_t thinned_batches_ = 0;
  bool has_resumed_ = false;
  bool has_told_of_no_trials_ = false;
  std::string told_summary_;
};

}  // namespace spikeguard
