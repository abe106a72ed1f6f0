#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace spikeguard {

/// The collective call of the guard that a rank is in.
enum class Call { check, pass_over, end_of_data, meet, fail, leave };

/// The few doubles of the one all-reduce. Each is a sum, so that any backend can carry it.
class Ballot {
 public:
  explicit Ballot(std::size_t signals) : sums_(first_signal_slot + 2 * signals) {}

  std::span<double> sums() { return sums_; }
  void clear() { std::ranges::fill(sums_, 0.0); }

  /// Says where this rank is. The number is small enough for exact sums of its square.
  void sign(Call call, std::int64_t batch) {
    const auto place = static_cast<double>(batch % 4096 * 8 + static_cast<int>(call));
    sums_[place_slot] += place;
    sums_[place_squared_slot] += place * place;
  }
  /// Whether all ranks signed alike, which is when the variance of their numbers is zero.
  bool in_step(int ranks) const {
    const double mean = std::floor(sums_[place_slot] / ranks);
    return mean * ranks == sums_[place_slot] && mean * mean * ranks == sums_[place_squared_slot];
  }

  /// This rank has more to say than the sums can carry.
  void raise_hand() { sums_[hands_slot] += 1; }
  bool any_hand() const { return sums_[hands_slot] != 0; }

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
  enum Slot : std::size_t {
    place_slot,
    place_squared_slot,
    hands_slot,
    averaged_parts_slot,
    squares_slot,
    huge_squares_slot,
    first_signal_slot,
  };
  // A norm whose square might overflow travels in these units.
  static constexpr double huge_unit = 0x1p600;

  std::vector<double> sums_;
};

}  // namespace spikeguard
