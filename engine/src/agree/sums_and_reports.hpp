#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "spikeguard/detail/tally.hpp"
#include "spikeguard/detector.hpp"

// What the ranks exchange about a batch: sums always, and reports when the sums ask for them.
namespace spikeguard {

/// The collective call of the guard that a rank is in.
enum class Call { check, pass_over, end_of_data, meet, fail, leave };

/// The few doubles of the one all-reduce. Each is a sum, so that any backend can carry it.
class StepSums {
 public:
  explicit StepSums(std::size_t signals) : sums_(first_signal_slot + 2 * signals) {}

  std::span<double> values() { return sums_; }
  void clear() { std::ranges::fill(sums_, 0.0); }

  /// Says where this rank is. The number is small enough for exact sums of its square.
  void add_place(Call call, std::int64_t batch) {
    const auto place = static_cast<double>(batch % 4096 * 8 + static_cast<int>(call));
    sums_[place_slot] += place;
    sums_[place_squared_slot] += place * place;
  }
  /// Whether all ranks are at one place, which is when the variance of their numbers is zero.
  bool in_step(int ranks) const {
    const double mean = std::floor(sums_[place_slot] / ranks);
    return mean * ranks == sums_[place_slot] && mean * mean * ranks == sums_[place_squared_slot];
  }

  /// This rank has more to say than the sums can carry.
  void ask_for_reports() { sums_[reports_slot] += 1; }
  bool reports_wanted() const { return sums_[reports_slot] != 0; }

  bool is_in_doubt() const { return sums_[doubt_slot] != 0; }

  void add_claim(detail::Claim claim) { sums_[slot_of(claim)] += 1; }
  bool is_claimed_by(int ranks, detail::Claim claim) const {
    return sums_[slot_of(claim)] == ranks;
  }

  void add(std::size_t signal, double value, double weight) {
    sums_[first_signal_slot + 2 * signal] += value * weight;
    sums_[first_signal_slot + 2 * signal + 1] += weight;
  }
  std::optional<double> mean(std::size_t signal) const {
    const double weight = sums_[first_signal_slot + 2 * signal + 1];
    if (weight == 0) return std::nullopt;
    return sums_[first_signal_slot + 2 * signal] / weight;
  }

  /// Adds the norm of a part of the gradients that are already averaged.
  void add_averaged_norm(double norm) {
    const bool huge = norm > std::sqrt(huge_unit);
    const double scaled = huge ? norm / huge_unit : norm;
    sums_[huge ? huge_squares_slot : squares_slot] += scaled * scaled;
    sums_[averaged_parts_slot] += 1;
  }
  std::optional<double> averaged_norm() const {
    if (sums_[averaged_parts_slot] == 0) return std::nullopt;
    return std::hypot(std::sqrt(sums_[squares_slot]),
                      std::sqrt(sums_[huge_squares_slot]) * huge_unit);
  }

 private:
  using enum detail::Slot;
  static std::size_t slot_of(detail::Claim claim) {
    return claim == detail::Claim::has_next_batch ? next_batch_slot : same_gradients_slot;
  }
  // A norm whose square might overflow travels in these units.
  static constexpr double huge_unit = 0x1p600;

  std::vector<double> sums_;
};

/// How much an event matters beside what the run has met, least first.
enum class Grade {
  /// It keeps coming back, and the user has been told. It is no event any more.
  known,
  /// Too small to do harm, or like earlier values that did none.
  mild,
  /// It is about to become known.
  recurring,
  /// Nothing speaks for it or against it.
  unusual,
  /// Out of all proportion. It is never learnt.
  gross,
  /// The loss has settled far above that of the untrained model.
  ruin,
};

/// A rank's own value that is an event, or is not finite and was let pass.
struct Flag {
  std::size_t signal = 0;
  double value = 0;
  Judgement judgement;
  std::optional<int> micro_batch;
  Grade grade = Grade::unusual;
};

/// What one rank tells the others when the sums show that something is up.
struct RankReport {
  int rank = 0;
  std::string host;
  Call call = Call::check;
  std::int64_t batch = 0;
  bool wants_stop = false;
  bool announces_change = false;
  bool has_suspects = false;
  std::string failure;
  /// Why the program has dropped the batch.
  std::optional<std::string> drop_reason;

  std::vector<Flag> flags;
  std::string origin;
  /// The first parameter with a non-finite gradient, and the first with a non-finite value.
  std::string non_finite_gradient;
  std::optional<std::string> non_finite_weight;
  /// The parameters that hold most of this rank's gradient norm, and that norm.
  std::string largest_gradients;
  double gradient_norm = 0;
};

}  // namespace spikeguard
