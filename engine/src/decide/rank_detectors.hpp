#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "agree/sums_and_reports.hpp"
#include "decide/experience.hpp"
#include "detector/signal_scorer.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// One rank's detectors, and the values of the batch in hand. It scores, and decides nothing.
///
/// A batch goes: `observe`, `judge_values`, the all-reduce, `judge_means`, `read_reports` if there
/// are any, at most one `learn`, `forget`. None of them allocates for a healthy batch.
class RankDetectors {
 public:
  /// With `judging` off, values are only averaged. The experience must outlive this.
  RankDetectors(const std::vector<Signal>& signals, std::span<const Experience> experience,
                int rank, int ranks, bool judging);

  std::optional<std::size_t> find(std::string_view name) const;
  /// Throws InputError for a weight that is negative or not finite.
  void observe(std::size_t signal, double value, double weight);
  /// Whether values were observed, all with weight 0.
  bool is_weightless(std::size_t signal) const;

  /// Says for each signal where a value is no event. False if a tally cannot stand in for this.
  bool foresee(detail::Forecast& forecast) const;

  /// Judges this rank's values and adds them to the sums.
  void judge_values(StepSums& sums);
  const std::vector<Flag>& flags() const { return flags_; }
  /// Judges the all-rank values, and returns whether any is an event.
  bool judge_means(const StepSums& sums);
  /// Judges this all-rank value in place of the sums'.
  void set_mean(std::size_t signal, std::optional<double> mean);
  /// What `set_mean` would make of it by itself.
  MeanScore score_mean(std::size_t signal, double mean) const;
  void read_reports(std::span<const RankReport> reports);
  bool is_non_finite_anywhere(std::size_t signal) const {
    return watched_[signal].observed.non_finite_anywhere;
  }
  /// Whether the mean or this rank's value stood out as others have before, and is taken for data.
  bool has_recurring_value() const;
  std::span<const MeanScore> means() const { return means_; }

  /// Before `learn`, if a change was announced: this batch's values are the first of a new start.
  void start_again();
  /// After a batch that was applied.
  void learn();
  /// After one that was skipped, live or on record: only the line's values are learnt.
  void learn(const SkipLine& line);
  /// Makes the readings those of a batch that was left out: the line's values, if it has one.
  void recall(const SkipLine* line);
  void forget();

  std::span<const Reading> readings() const { return readings_; }

  Json save() const;
  /// Signals that the state does not have start afresh. Throws InputError.
  void load(const Fields& state, bool with_own);

 private:
  struct Observed {
    double weighted_sum = 0;
    double weight = 0;
    int count = 0;
    std::optional<double> non_finite;
    int non_finite_at = 0;
    bool non_finite_anywhere = false;
    /// Set if this rank's own value was flagged.
    std::optional<Grade> grade;

    std::optional<double> value() const;
  };
  struct Watched {
    DetectorOptions options;
    SignalScorer scorer;
    Observed observed;
  };

  Judgement judge_own(std::size_t signal, double value) const;
  Grade grade_own(std::size_t signal, double value, Judgement& judgement) const;
  bool follows_loss(std::size_t signal, const Judgement& judgement) const;
  bool is_mine(const SkipLine& line, const FlaggedValue& flag) const;

  std::span<const Experience> experience_;
  int rank_;
  int ranks_;
  bool judging_;
  bool gradient_action_is_set_;
  std::vector<Watched> watched_;
  std::vector<MeanScore> means_;
  std::vector<Reading> readings_;
  std::vector<Flag> flags_;
};

}  // namespace spikeguard
