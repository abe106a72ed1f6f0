#pragma once

#include <cstdint>
#include <vector>

#include "experiment/trials.hpp"

namespace spikeguard {

/// The losses of this rank's pass that are not finite, or absurd beside a limit.
class Suspects {
 public:
  /// A part of the plan that has some.
  struct Group {
    std::size_t part = 0;
    std::int64_t size = 0;
    /// Empty where the loss does not tell which: it is one number, or every sample has it.
    std::vector<std::int64_t> places;
  };

  Suspects(const Trials& trials, double limit);
  /// No loss up to this size is a suspect.
  static double surely_sound(double limit);

  bool empty() const { return groups_.empty(); }
  const std::vector<Group>& groups() const { return groups_; }
  bool has_non_finite() const { return has_non_finite_; }
  double worst() const { return worst_; }

  /// The plan for trying them again. Samples move to other places and get a sound one beside them,
  /// so that a fault that belongs to a place, or to the device, is not laid at their door.
  Plan for_a_second_try() const;
  /// Whether that plan's losses show all of them, though perhaps less so, and nothing else.
  bool are_confirmed_by(const std::vector<detail::Losses>& losses) const;
  /// Whether the losses of the batch's own plan show all of them again.
  bool are_repeated_in(const std::vector<detail::Losses>& losses) const;
  /// Whether some samples of a micro-batch of `size` may hold one that is absurd by itself.
  bool shows_in(const detail::Losses& losses, const detail::Part& part, std::int64_t size) const;

 private:
  double limit_for_mean(std::int64_t count, std::int64_t size) const;

  const Trials& trials_;
  double limit_;
  std::vector<Group> groups_;
  bool has_non_finite_ = false;
  double worst_ = 0;
};

}  // namespace spikeguard
