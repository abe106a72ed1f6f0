#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "decide/events.hpp"
#include "decide/policy.hpp"
#include "decide/rank_detectors.hpp"

namespace spikeguard {

inline constexpr double not_measured = std::numeric_limits<double>::quiet_NaN();

/// A verdict that applies nothing and has measured nothing.
inline Verdict blank_verdict(std::int64_t batch) {
  return {.batch = batch, .loss = not_measured, .grad_norm = not_measured};
}

/// Whether the program has refused the batch itself.
inline bool is_dropped(const Event& event) { return event.signal.empty(); }

/// How a run and its option `recover` take part in a check. A first one hands its troubles out as a
/// `retry`, and a second brings what the experiments have shown.
struct Ruling {
  enum class Asks { never, about_weights, about_any_trouble };
  Asks asks = Asks::never;
  /// This rank has cause to ask, whatever the detectors say.
  bool has_suspects = false;
  /// The batch can be run again, so a finite loss is refused only after an experiment.
  bool is_probed = false;

  std::optional<Cause> cause = {};
  std::string reason = {};
  std::int64_t dropped_samples = 0;
  /// The batch is skipped for this.
  std::optional<Event> refusal = {};
  /// What a first attempt showed and a second did not.
  std::vector<Event> transient = {};
  /// Whether the pass may have drawn its own data, with the generators that a skip puts back.
  std::function<bool()> may_have_drawn_data = {};
};

/// What the last check found, beside its verdict.
struct Findings {
  std::vector<Trouble> troubles;
  bool is_announced = false;
};

/// What the sequence decides for: one rank of a live run, or all ranks of a simulated one. All
/// input and output lies behind it.
class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  virtual ~Job() = default;

  /// Of the ranks in this process. They have judged the batch, and read the reports.
  virtual std::span<RankDetectors> detectors() = 0;
  virtual History history() const = 0;
  /// Whether training goes on as it is, whatever is decided.
  virtual bool only_watches() const = 0;
  /// Makes the gradients ready to step on. Returns the parameter whose average overflowed, if any.
  virtual std::optional<std::string> prepare_gradients(Verdict& verdict) = 0;
  virtual void record(std::span<const ExclusionLine> lines) = 0;
};

/// From a batch's scores to its verdict: events, action, gradients, budget, record, learning. The
/// guard, `replay`, `tune` and the simulation of many ranks all run this. The options must outlive
/// it.
class Sequence {
 public:
  Sequence(const GuardOptions& options, int ranks);

  const std::vector<Signal>& signals() const { return signals_; }
  /// For each signal. The span stays valid.
  std::span<const Experience> experience() const { return experience_; }
  /// A raise is only reported, in `Verdict::action`.
  Verdict decide(Job& job, const Position& position, std::span<const RankReport> reports,
                 const Attempt& attempt = {}, Ruling ruling = {});
  const Findings& findings() const { return findings_; }
  /// A batch on record was left out. It counts as it did when it was refused.
  void pass_over(std::span<RankDetectors> ranks, const SkipLine& line);
  /// The same for the last batch of a rollback's range.
  void pass_over(const RollbackLine& line);
  /// The batch that was to be run again will not be.
  void forget_retry() { first_attempt_.clear(); }

  /// The skip budget and the experience, as fields of the guard's state.
  void save(Json& state) const;
  /// Signals that the state does not have start afresh. Throws InputError and changes nothing, also
  /// if `load_others` throws.
  void load(const Fields& state, const std::function<void()>& load_others);

 private:
  void add_overflowed_average(const Job& job, Verdict& verdict, std::vector<Trouble>& troubles,
                              std::string parameter) const;
  void learn_applied(Job& job, const BatchScores& scores, std::span<const Trouble> troubles,
                     bool is_announced);
  void learn_refused(std::span<RankDetectors> ranks, const SkipLine& line);
  void refuse(Job& job, const Position& position, const Verdict& verdict, const BatchScores& scores,
              bool batch_is_to_blame, const Ruling& ruling);

  const GuardOptions& options_;
  std::vector<Signal> signals_;
  int ranks_;
  Policy policy_;
  std::vector<Experience> experience_;
  // The events that asked for a retry, until the second check of that batch.
  std::vector<Event> first_attempt_;
  Findings findings_;
};

}  // namespace spikeguard
