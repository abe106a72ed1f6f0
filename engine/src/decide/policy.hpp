#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {

/// What a run has been through, as far as it bears on a rollback.
struct History {
  const Exclusions& exclusions;
  /// The batches at which there are checkpoints, ascending.
  std::span<const std::int64_t> restore_points;
};

/// Turns events into one action, and keeps count of the skips. The options must outlive it.
class Policy {
 public:
  explicit Policy(const GuardOptions& options) : options_(&options) {}

  /// Sets the action of each event and of the verdict, and its `rollback` and `reason`. Changes
  /// nothing here, since the batch may yet be retried.
  void decide(Verdict& verdict, const History& history) const;
  /// Counts a final verdict, and turns a skip past the budget into a raise.
  void settle(Verdict& verdict);

  Json save() const;
  void load(const Fields& state);

 private:
  const SignalOptions& options_of(const std::string& signal) const;
  Action wanted_action(const Event& event, const History& history) const;
  std::optional<std::string> why_over_budget(std::int64_t batch) const;

  const GuardOptions* options_;
  int skips_in_a_row_ = 0;
  std::deque<std::int64_t> recent_skips_;
};

/// The earliest of the last `count` trained batches before `batch`; `batch` if there are none.
std::int64_t look_back(const Exclusions& exclusions, std::int64_t batch, std::int64_t count);

}  // namespace spikeguard
