#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>

#include "decide/rollback_plan.hpp"
#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// Turns troubles into one action, and keeps count of the skips. The options must outlive it.
class Policy {
 public:
  explicit Policy(const GuardOptions& options) : options_(&options) {}

  /// Sets the verdict's events, each with its action and advice, and its own `action`, `rollback`
  /// and `reason`. Changes nothing here, since the batch may yet be retried.
  void decide(Verdict& verdict, std::span<Trouble> troubles, const History& history) const;
  /// Counts a final verdict, and turns a skip past the budget into a raise.
  void settle(Verdict& verdict, const History& history);
  /// Counts a skip that is on record, so that a restart has no more budget than the run before.
  void count_skip(std::int64_t batch);
  bool is_over_budget(std::int64_t batch) const { return why_over_budget(batch).has_value(); }

  Json save() const;
  void load(const Fields& state);

 private:
  const SignalOptions& options_of(const std::string& signal) const;
  Action wanted_action(const Trouble& trouble, const History& history) const;
  Action action_on_spike(const Trouble& trouble, const History& history) const;
  Action action_on_ruin(const Trouble& trouble, const History& history) const;
  void try_rollback(Verdict& verdict, Trouble& trouble, const History& history) const;
  std::string advice_to_take_back(std::int64_t since, std::int64_t batch,
                                  const History& history) const;
  std::optional<std::string> why_over_budget(std::int64_t batch) const;

  const GuardOptions* options_;
  int skips_in_a_row_ = 0;
  std::deque<std::int64_t> recent_skips_;
};

}  // namespace spikeguard
