#include "decide/rates.hpp"

#include <algorithm>
#include <cmath>

#include "detector/saved_fields.hpp"

namespace spikeguard {

double Rates::factor(double scheduled, std::optional<double> cap) const {
  if (!cap || !(scheduled > 0)) return 1;
  return std::min(1.0, *cap / std::max(scheduled, peak_));
}

void Rates::learn(std::int64_t step, double scheduled, double factor) {
  constexpr std::size_t steps_of_a_peak = 3;
  if (recent_.size() == steps_of_a_peak) recent_.erase(recent_.begin());
  recent_.push_back(scheduled);
  peak_ = std::max(peak_, std::ranges::min(recent_));
  last_ = scheduled * factor;

  const auto age = static_cast<double>(step);
  if (!earlier_steps_.empty() && age < 1.1 * earlier_steps_.back()) return;
  earlier_steps_.push_back(age);
  earlier_rates_.push_back(last_);
  while (earlier_steps_.size() > 1 && earlier_steps_[1] <= age / 2) {
    earlier_steps_.erase(earlier_steps_.begin());
    earlier_rates_.erase(earlier_rates_.begin());
  }
}

bool Rates::was_held(std::int64_t step) const {
  constexpr std::int64_t least_age = 32;
  return step >= least_age && !earlier_rates_.empty() && earlier_rates_.front() >= 0.8 * last_;
}

Json Rates::save() const {
  return {{"recent", saved_numbers(recent_)},
          {"peak", json_number(peak_)},
          {"last", json_number(last_)},
          {"earlier_steps", saved_numbers(earlier_steps_)},
          {"earlier_rates", saved_numbers(earlier_rates_)}};
}

void Rates::load(const Fields& state) {
  recent_ = read_saved_numbers(state, "recent", HUGE_VAL);
  peak_ = state.number("peak");
  last_ = state.number("last");
  earlier_steps_ = read_saved_numbers(state, "earlier_steps", HUGE_VAL);
  earlier_rates_ = read_saved_numbers(state, "earlier_rates", HUGE_VAL);
  if (earlier_rates_.size() != earlier_steps_.size()) {
    state.refuse("earlier_rates", "one for each of earlier_steps");
  }
}

}  // namespace spikeguard
