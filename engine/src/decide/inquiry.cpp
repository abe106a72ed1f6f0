#include "decide/inquiry.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace spikeguard {

double Inquiry::mean() const {
  return std::accumulate(differences_.begin(), differences_.end(), 0.0) / count();
}

Inquiry::Answer Inquiry::add(double now, double then) {
  const double difference = now - then;
  constexpr int most_batches = 8;
  // Older weights that fail on today's data are no way out.
  if (!std::isfinite(difference)) return Answer::well;
  differences_.push_back(difference);
  sum_then_ += then;
  const int n = count();
  if (n < 2) return Answer::open;
  const double average = mean();
  double squares = 0;
  for (const double each : differences_) squares += (each - average) * (each - average);
  const double error = std::sqrt(squares / (n - 1) / n);

  // Student's t at about 1%, one-sided.
  if (n >= 3 && average > margin_ && average > (3 + (6.0 / (n - 2))) * error) return Answer::worse;
  if (has_grown() && n >= 4 && average > -least_gain_) return Answer::grown;
  const bool must_gain = margin_ == 0;
  const bool is_clear = must_gain ? n >= 4 && average + (3 * error) < 0
                                  : average + error < (has_grown() ? -least_gain_ : margin_);
  if (!is_clear && n < most_batches) return Answer::open;
  // Damage gives skewed differences, whose spread hides that they all have one sign.
  if (average > margin_ && std::ranges::min(differences_) > 0) return Answer::worse;
  return average > (must_gain ? -error : std::max(margin_ / 3, error)) ? Answer::doubtful
                                                                       : Answer::well;
}

}  // namespace spikeguard
