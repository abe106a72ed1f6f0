#include "detector/adaptive_rule.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "detector/saved_fields.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {
namespace {

constexpr double no_limit = std::numeric_limits<double>::infinity();
// Larger values are taken as this one, so that sums of squares stay finite.
constexpr double largest_value = 1e150;

// The least margin, as a share of the level, at the default threshold.
constexpr double smooth_share = 0.04;

}  // namespace

AdaptiveRule::AdaptiveRule(const DetectorOptions& options, int ranks)
    : options_(options),
      ranks_(ranks),
      rank_widening_(std::log(ranks) / 3),
      errors_(options.window) {
  forecast();
}

double AdaptiveRule::inside(double value) const {
  return std::clamp(worse_direction(options_.mode) * value, -largest_value, largest_value);
}

void AdaptiveRule::forecast() {
  if (learnt_ == 0) {
    expected_ = std::numeric_limits<double>::quiet_NaN();
    margin_ = drift_margin_ = no_limit;
    return;
  }
  const auto length = static_cast<int>(
      std::min(learnt_, std::clamp<std::int64_t>(learnt_ / 4, row_length, TrendLine::capacity)));
  expected_ = line_.predict(length);
  // A steep fall must not be carried past zero in a signal that has not been below it.
  if (expected_ < 0 && line_.newest() >= 0 && std::ranges::min(line_.values().last(length)) >= 0) {
    expected_ = 0;
  }

  // A spread from few values is often too small, and among many ranks some rank's always is.
  const double doubt = row_length / static_cast<double>(learnt_);
  double widening = 1 + doubt + rank_widening_;
  if (learnt_ < 16) widening = std::max(widening, (1 + doubt) * std::pow(ranks_ / 4.0, doubt / 2));
  const double share = std::max(options_.rtol ? 0 : smooth_share, doubt * doubt / 2);
  const double level = std::abs(expected_);
  const double noise = errors_.spread() * widening;
  const double least = share * level * (1 / DetectorOptions{}.threshold);
  spread_ = std::max(noise, least);
  drift_spread_ = std::max(drift_.stray() * noise, least);

  const double tolerance = std::max(options_.atol.value_or(0), options_.rtol.value_or(0) * level);
  margin_ = std::max(options_.threshold * spread_, tolerance);
  drift_margin_ = std::max(options_.threshold * drift_spread_, tolerance);
  // One rank sees too little of a signal that is often zero. The mean of all is still judged.
  if (ranks_ > 1 && std::ranges::count(line_.values().last(length), 0.0) > 0) {
    margin_ = drift_margin_ = no_limit;
  }
}

std::optional<EventKind> AdaptiveRule::classify(double value) const {
  if (value - expected_ > margin_) {
    const bool in_row = row_count_ > 0 && row_[0] > expected_;
    if (in_row) return row_count_ == row_length - 1 ? EventKind::level_shift : EventKind::spike;
    // A value that crept over the limit is no fault of its batch.
    return value - line_.newest() > margin_ / 2 ? EventKind::spike : EventKind::drift;
  }
  if (drift_.rise_with(value) > drift_margin_) return EventKind::drift;
  return std::nullopt;
}

Judgement AdaptiveRule::judge(double value) const {
  const double worse = worse_direction(options_.mode);
  Judgement judgement{.expected = worse * expected_,
                      .limit = worse * (is_warm() ? expected_ + margin_ : no_limit)};
  if (!std::isfinite(value)) {
    if (options_.finite_only) {
      judgement.event = EventKind::non_finite;
    } else if (worse * value > 0) {
      judgement.event = EventKind::spike;
    }
    return judgement;
  }
  if (!is_warm()) return judgement;

  const double taken = inside(value);
  const auto score = [](double excess, double spread) { return excess > 0 ? excess / spread : 0; };
  judgement.score =
      std::max(score(taken - expected_, spread_), score(drift_.rise_with(taken), drift_spread_));
  judgement.event = classify(taken);
  if (judgement.event == EventKind::level_shift) judgement.age = row_count_;
  if (judgement.event != EventKind::drift) return judgement;
  judgement.age = std::min(drift_.age(), learnt_);
  if (taken - expected_ <= margin_) {
    judgement.expected = worse * drift_.low();
    judgement.limit = worse * (drift_.low() + drift_margin_);
  }
  return judgement;
}

Judgement AdaptiveRule::update(double value) {
  const Judgement judgement = judge(value);
  if (!std::isfinite(value)) return judgement;
  const double taken = inside(value);
  // The warmup only keeps quiet: a wild value stays out of the statistics all the same.
  learn(taken, is_warm() || is_starting() ? judgement.event : classify(taken));
  ++seen_;
  forecast();
  return judgement;
}

void AdaptiveRule::learn(double value, std::optional<EventKind> event) {
  const bool jumped = event && event != EventKind::drift;
  if (is_starting() && !jumped) return learn_first(value);
  if (!is_starting()) ++learnt_;
  // A sudden fall is no event, but it would tilt the line and inflate the spread.
  if (jumped || expected_ - value > margin_ / 2) return learn_outlier(value);

  row_count_ = 0;
  errors_.push(std::min(value - expected_, margin_));
  if (event)
    return move_to(value - expected_ > margin_ ? value
                                               : std::max(drift_.average_with(value), expected_));
  line_.push(value);
  if (learnt_ < 2 * std::int64_t{row_length}) return drift_.reset(value);
  drift_.push(value, expected_, drift_margin_);
}

void AdaptiveRule::learn_first(double value) {
  row_count_ = 0;
  if (learnt_ > 0) errors_.push((value - line_.newest()) / std::numbers::sqrt2);
  line_.push(value);
  drift_.reset(value);
  if (++learnt_ < row_length) return;

  // These values were never judged, so the one that is far from all others is judged now.
  Row values;
  std::ranges::copy(line_.values().last<row_length>(), values.begin());
  Row sorted = values;
  std::ranges::sort(sorted);
  if (sorted[1] - sorted[0] > sorted[3] - sorted[2]) std::ranges::reverse(sorted);
  const double usual = std::max(10 * std::abs(sorted[2] - sorted[0]), std::abs(sorted[1]) / 2);
  if (usual > 0 && std::abs(sorted[3] - sorted[2]) > usual) {
    std::ranges::replace(values, sorted[3], sorted[1]);
  }
  start_from(values);
}

double AdaptiveRule::largest_error() const {
  // An outlier counts as an ordinary peak, so that repeated faults cannot push the limit up...
  if (line_.newest() != 0) return ErrorWindow::normal_peak * errors_.spread();
  // ...but a signal that rests at zero shows its size in nothing else.
  return margin_ > 0 ? margin_ : no_limit;
}

void AdaptiveRule::learn_outlier(double value) {
  if (row_count_ > 0 && (row_[0] > expected_) != (value > expected_)) row_count_ = 0;
  row_[row_count_++] = value;
  if (row_count_ == 1) errors_.push(std::min(std::abs(value - expected_), largest_error()));
  if (row_count_ < row_length) return;

  // The old spread still holds after a clean step down, as at the start of an epoch.
  const auto [lowest, highest] = std::ranges::minmax(row_);
  if (value > expected_ || highest - lowest > margin_) start_from(row_);
  move_to(value);
}

void AdaptiveRule::start_from(Row values) {
  start_again();
  for (const double value : values) {
    if (learnt_++ > 0) errors_.push((value - line_.newest()) / std::numbers::sqrt2);
    line_.push(value);
  }
  drift_.reset(values.back());
}

void AdaptiveRule::start_again() {
  learnt_ = row_count_ = 0;
  errors_.clear();
  forecast();
}

void AdaptiveRule::move_to(double level) {
  line_.fill(level);
  drift_.reset(level);
  row_count_ = 0;
}

Json AdaptiveRule::save() const {
  return {{"seen", seen_},
          {"learnt", learnt_},
          {"line", saved_numbers(line_.values())},
          {"errors", errors_.save()},
          {"drift", drift_.save()},
          {"row", saved_numbers(std::span(row_).first(row_count_))}};
}

void AdaptiveRule::load(const Fields& state) {
  seen_ = read_saved_count(state, "seen");
  learnt_ = read_saved_count(state, "learnt", seen_);
  const std::vector<double> line = read_saved_numbers(state, "line", largest_value);
  if (line.size() != TrendLine::capacity) state.refuse("line", "a list of 32 numbers");
  for (const double value : line) line_.push(value);
  errors_.load(state.object("errors"));
  // A prediction from values of the largest size can be a little larger.
  drift_.load(state.object("drift"), 4 * largest_value);
  const std::vector<double> row = read_saved_numbers(state, "row", largest_value);
  if (row.size() >= row_length) state.refuse("row", "a list of at most 3 numbers");
  std::ranges::copy(row, row_.begin());
  row_count_ = static_cast<int>(row.size());
  forecast();
}

}  // namespace spikeguard
