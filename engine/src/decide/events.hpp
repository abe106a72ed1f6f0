#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "agree/sums_and_reports.hpp"
#include "decide/experience.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {

/// All that the ranks know of one batch. It is the same on every rank.
struct BatchScores {
  std::span<const Signal> signals;
  std::span<const Experience> experience;
  std::span<const MeanScore> means;
  std::span<const RankReport> reports;
  int ranks = 1;
  std::int64_t batch = 0;
};

/// An event, with what else the policy needs to know of it.
struct Trouble {
  Event event;
  Grade grade = Grade::unusual;
  Onset onset;
  /// The values before it were flagged too.
  bool has_lasted = false;
  /// As `Experience` has them.
  bool is_moderate = false;
  bool is_steady_step = false;
  bool is_at_a_meant_level = false;
  /// The option that would have let it pass, where it is close enough to the limit to suggest one.
  std::string lenient_option;
  /// Set by the policy: a rollback has shown that this level is no damage.
  bool is_planned = false;
};

/// One for each signal and kind, with no action yet. If the model's state is not finite, that is
/// the only one: the batch is not to blame for what follows from it.
std::vector<Trouble> find_troubles(const BatchScores& scores, const Exclusions& exclusions);
/// A rise of the loss over its best stretch, which the batches before this one have shown.
std::optional<Trouble> find_slow_rise(const BatchScores& scores);

/// What a skip line holds for the detectors: for each flagged signal its mean, then the ranks'.
std::vector<FlaggedValue> flagged_values(const BatchScores& scores);

/// A sudden one in the loss or the gradient, which is neither slight nor known to recur.
bool is_worth_an_experiment(const Trouble& trouble);
bool is_non_finite_gradient(const Event& event);
std::vector<int> all_ranks(int count);

}  // namespace spikeguard
