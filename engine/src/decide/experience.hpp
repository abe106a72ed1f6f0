#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "agree/sums_and_reports.hpp"
#include "decide/course.hpp"
#include "decide/recurrence.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {

/// The all-rank value of a signal in this batch. It is the same on every rank.
struct MeanScore {
  std::optional<double> value;
  Judgement judgement;
  Grade grade = Grade::unusual;

  bool is_event() const { return judgement.event && grade != Grade::known; }
};

/// Where a drift or level shift began.
struct Onset {
  /// The batch of its first value, and that of the last value before it.
  std::int64_t since_batch = 0;
  std::int64_t sound_batch = 0;
  /// The signal is not given in every batch.
  bool is_sparse = false;
};

/// What a run has met in one signal: its course, and the high values that keep coming back. A
/// detector says that a value stands out; this says how much that matters. It learns only from
/// what all ranks know, so it is the same on every rank. docs/policy.md gives the rules.
class Experience {
 public:
  explicit Experience(const Signal& signal);

  /// Of a finite value. A gross one's judgement is changed, so that it is never a new level.
  MeanScore grade_mean(double value, const Judgement& judgement) const;
  Grade grade_own(double value, Judgement& judgement) const;
  /// Whether the detector on the mean may learn this value.
  bool teaches_detector(const MeanScore& mean) const;
  /// Whether a rank should tell the others of a value that is `known`.
  bool wants_known_values() const { return own_spikes_.is_stale(clock_); }
  /// Whether the last few values were all flagged, on the mean or on one rank.
  bool has_lasted() const;
  /// Whether a level shift to this value goes from one steady level to another, as a planned change
  /// does.
  bool is_steady_step(double value) const;
  /// Whether the signal is near its start or an announced level, or better. A step up from any
  /// other level is one more stair, however steady.
  bool is_at_a_meant_level() const;
  /// Whether it is within an order of magnitude of what the run has met.
  bool is_moderate(double value) const;
  /// Whether a spike to this value is slight if its batch has an ordinary gradient.
  bool is_slight_beside_ordinary_gradient(double value) const;
  Onset onset(std::int64_t batch, std::int64_t age, const Exclusions& exclusions) const;
  const Course& course() const { return course_; }
  /// The course's pending rise, in the signal's own direction.
  std::optional<Course::Rise> rise() const;

  /// `flagged` has the ranks' values that their own detectors flagged, among those of any signal.
  void learn(std::int64_t batch, const MeanScore& mean, std::span<const FlaggedValue> flagged,
             bool applied);
  /// A rollback has shown that a level shift to this value is no damage. Call it before `learn`.
  void accept_as_planned(double value);
  /// A rollback left out all that the run knew of this signal, which was at this level.
  void recall_level(double level);
  /// The user has announced a change.
  void start_again();
  void accept_rise() { course_.accept_rise(); }

  Json save() const;
  /// Throws InputError.
  void load(const Fields& state);

 private:
  double inside(double value) const;
  double excess(double value) const { return inside(value) - level_; }
  bool is_like_the_level(double value) const;
  double size(const Recurrence& spikes) const;
  double gross_excess(const Recurrence& spikes, bool lasts) const;
  bool is_slight(double value, const Judgement& judgement) const;
  bool gives_back_little(double value) const;
  Grade grade_spike(double value, const Judgement& judgement, const Recurrence& spikes) const;
  Grade grade_rise(double value, const Judgement& judgement) const;
  bool is_gross(double value, const Recurrence& spikes, bool lasts) const;
  void settle_rise();
  void learn_own(std::span<const FlaggedValue> flagged);
  void learn_mean(const MeanScore& mean, double value);
  template <class Self, class Visit>
  static void for_each_field(Self& self, Visit visit);

  Signal signal_;
  bool is_loss_;
  bool is_gradient_;
  /// Off under Lightning's rule, which keeps its exact meaning.
  bool is_on_;

  /// The values so far, those of them that were trained on, and the batches of the newest in a
  /// ring.
  std::int64_t clock_ = 0;
  std::int64_t trained_ = 0;
  std::array<std::int64_t, 8> batches_{};
  /// What the detector last expected, in the direction in which larger is worse.
  double level_ = 0;
  /// The worst level that began with an announced change.
  double announced_ = 0;
  bool touches_zero_ = false;
  bool is_changing_ = false;
  Course course_;
  Recurrence spikes_;
  Recurrence own_spikes_;
  Recurrence rises_;

  /// The flagged means in a row so far, and their smallest and largest excess.
  std::int64_t in_row_ = 0;
  double row_low_ = 0;
  double row_high_ = 0;
  bool row_was_a_level_ = false;
  /// The same count for the rank that was flagged last.
  std::int64_t own_in_row_ = 0;
  std::int64_t own_rank_ = 0;
};

}  // namespace spikeguard
