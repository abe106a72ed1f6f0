#include "decide/progress.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "detector/saved_fields.hpp"

namespace spikeguard {
namespace {

// With the candidate, these fill the slots of the snapshots.
constexpr std::size_t most_trusted = 3;
// Damage may come this many steps before the loss shows it.
constexpr std::int64_t horizon = 512;
// Until this step the untrained weights are kept, and the present ones are held against them.
constexpr std::int64_t end_of_start = 48;

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// The standard deviation of normal values, unmoved by a few others.
double spread_of(std::vector<double> values, double median) {
  for (double& value : values) value = std::abs(value - median);
  return 1.4826 * median_of(std::move(values));
}

Json point_json(const Progress::Point& point) {
  return {{"batch", point.batch},
          {"step", point.step},
          {"rate", json_number(point.rate)},
          {"was_held", point.was_held}};
}

Progress::Point saved_point(const Fields& point) {
  return {point.integer("batch"), point.integer("step"), point.number("rate"),
          point.boolean("was_held")};
}

}  // namespace

bool Progress::is_time_to_look(std::int64_t step) {
  const auto age = static_cast<std::uint64_t>(step);
  if (age <= 16) return age == 0 || std::has_single_bit(age);
  return age % std::clamp<std::uint64_t>(std::bit_floor(age) / 32, 16, 256) == 0;
}

void Progress::offer(std::int64_t batch, std::int64_t step, Trust trusted) {
  const Point point{batch, step, rates_.last(), rates_.was_held(step)};
  newest_point_ = batch;
  will_look_ = true;
  candidate_ = point;
  accepts_next_ = trusted == Trust::with_its_level || trusted_.empty();
  if (trusted == Trust::if_earned && !accepts_next_) return;
  trust(*std::exchange(candidate_, std::nullopt));
}

void Progress::trust(const Point& point) {
  trusted_.push_back(point);
  if (trusted_.size() <= most_trusted) return;
  // The oldest stays until the next is old enough to stand in for it.
  const bool is_covered = point.step > end_of_start &&
                          trusted_[1].step <= point.step - std::min(point.step / 2, horizon);
  trusted_.erase(is_covered ? trusted_.begin() : trusted_.end() - 2);
}

bool Progress::learn(double value) {
  if (start_ == unknown) start_ = value;
  window_.push_back(value);
  if (!(value - level_ > 3 * std::abs(level_))) return false;
  if (++hard_batches_ > 1 && value <= hardest_) return false;
  hardest_ = value;
  return true;
}

double Progress::share_of_hard(std::int64_t step) const {
  return static_cast<double>(hard_batches_) /
         static_cast<double>(std::max<std::int64_t>(step - accepted_step_, 1));
}

double Progress::scale() const {
  return std::max({start_ - best_, std::abs(best_) / 2, std::numeric_limits<double>::min()});
}

bool Progress::has_restarted() const {
  return !trusted_.empty() && rates_.last() > 1.5 * trusted_.back().rate &&
         rates_.last() <= 1.25 * proven_rate_;
}

bool Progress::has_rate_jumped() const {
  return !trusted_.empty() && highest_rate_ > 4 * std::max(trusted_.back().rate, proven_rate_);
}

bool Progress::is_stale(std::int64_t step) const {
  return step - accepted_step_ >= std::max<std::int64_t>(96, trusted_.back().step / 2);
}

std::optional<Inquiry> Progress::look(std::int64_t step, bool is_in_trouble,
                                      const std::function<double(const Point&)>& growth) {
  will_look_ = false;
  earlier_level_ = std::exchange(level_, median_of(window_));
  const double spread = spread_of(window_, level_);
  noise_ = 1.25 * spread / std::sqrt(static_cast<double>(window_.size()));
  // The median lags, and the point was taken at the end of its window.
  const bool ends_badly =
      is_in_trouble || (window_.size() >= 8 &&
                        median_of({window_.end() - 3, window_.end()}) > level_ + (3 * spread));
  window_.clear();
  // Weights that begin small grow for a while before the loss first moves.
  const bool has_moved = std::max(start_ - best_, level_ - start_) > 0.05 * std::abs(start_);
  const double doublings = has_moved ? std::log2(growth(trusted_.back())) : 0;
  const bool have_grown = doublings > 1;
  const double least_gain = have_grown ? 0.02 * doublings * doublings * scale() : 0;
  const bool is_best = !ends_badly && level_ < best_ - least_gain;
  if (is_best) proven_rate_ = std::max(proven_rate_, rates_.last());
  if (std::exchange(accepts_next_, false) || is_best || (has_restarted() && !is_in_trouble)) {
    accept(step);
    return std::nullopt;
  }
  const double setback = (level_ - best_) / scale();
  // The noise of a loss that explodes is as large as its level.
  const bool is_clear =
      setback > 10 || (setback > 0.05 && level_ - best_ > 4 * std::hypot(noise_, best_noise_));
  looks_in_setback_ = is_clear ? looks_in_setback_ + 1 : 0;
  if (is_put_off(step)) return std::nullopt;

  // An old run has more to lose by going back, and its passing ripples are given time to pass.
  const std::int64_t waited = std::max<std::int64_t>(step - accepted_step_, 1);
  const double patience =
      0.035 * static_cast<double>(trusted_.back().step) / static_cast<double>(waited);
  const double notable = waited >= horizon ? 1e-3 : std::max(1e-3, patience);
  const bool has_lasted = waited >= (step < 48 || setback > 1 ? 12 : 27) && setback >= notable;
  if (!has_lasted && !(have_grown && (waited >= 12 || setback > 0.25)) && !is_stale(step)) {
    return std::nullopt;
  }
  const double margin = std::max(std::min(notable, 0.1), waited < 64 ? 0.01 : 0);
  return Inquiry(margin * scale(), least_gain);
}

bool Progress::has_stalled_at_the_start(std::int64_t step) const {
  // A loss that has fallen further than that has more likely converged.
  const double gain = (start_ - level_) / std::abs(start_);
  return step >= 32 && step <= end_of_start && trusted_.front().step == 0 && gain > 0.05 &&
         gain < 2.0 / 3 && earlier_level_ - level_ < 0.15 * scale();
}

bool Progress::has_clear_setback() const {
  return looks_in_setback_ >= 2 || (looks_in_setback_ == 1 && level_ > start_);
}

void Progress::accept(std::int64_t step) {
  best_ = level_;
  best_noise_ = noise_;
  accepted_step_ = quiet_until_ = step;
  looks_in_setback_ = hard_batches_ = 0;
  highest_rate_ = 0;
  if (candidate_) trust(*std::exchange(candidate_, std::nullopt));
}

void Progress::start_again() {
  window_.clear();
  start_ = level_ = best_ = unknown;
  looks_in_setback_ = hard_batches_ = 0;
  samples = {};
}

void Progress::learn_rate(std::int64_t step, double scheduled, double factor) {
  rates_.learn(step, scheduled, factor);
  highest_rate_ = std::max(highest_rate_, rates_.last());
  // The first point is taken before any rate is known, and a warm-up may begin at 0.
  for (Point& point : trusted_) {
    if (point.rate == 0) point.rate = rates_.last();
  }
}

Json Progress::save() const {
  Json state{{"trusted", Json::array()},
             {"candidate", candidate_ ? point_json(*candidate_) : Json()},
             {"newest_point", newest_point_},
             {"will_look", will_look_},
             {"accepts_next", accepts_next_},
             {"window", saved_numbers(window_)},
             {"start", json_number(start_)},
             {"level", json_number(level_)},
             {"best", json_number(best_)},
             {"noise", json_number(noise_)},
             {"best_noise", json_number(best_noise_)},
             {"accepted_step", accepted_step_},
             {"quiet_until", quiet_until_},
             {"looks_in_setback", looks_in_setback_},
             {"hard_batches", hard_batches_},
             {"hardest", json_number(hardest_)},
             {"proven_rate", json_number(proven_rate_)},
             {"highest_rate", json_number(highest_rate_)},
             {"given_rate", json_number(given_rate)},
             {"rates", rates_.save()},
             {"samples", samples.save()},
             {"trail", Json::array()}};
  for (const Point& point : trusted_) state["trusted"].push_back(point_json(point));
  for (const auto& [batch, loss] : trail) {
    state["trail"].push_back({{"batch", batch}, {"loss", json_number(loss)}});
  }
  return state;
}

void Progress::load(const Fields& state) {
  *this = {};
  for (const Json& point : state.array("trusted")) trusted_.push_back(saved_point(Fields(point)));
  if (state.has("candidate")) candidate_ = saved_point(state.object("candidate"));
  newest_point_ = state.integer("newest_point");
  will_look_ = state.boolean("will_look");
  if (will_look_ && trusted_.empty()) state.refuse("trusted", "a list of at least one");
  accepts_next_ = state.boolean("accepts_next");
  window_ = read_saved_numbers(state, "window", HUGE_VAL);
  start_ = state.number("start");
  level_ = state.number("level");
  best_ = state.number("best");
  noise_ = state.number("noise");
  best_noise_ = state.number("best_noise");
  accepted_step_ = state.integer("accepted_step");
  quiet_until_ = state.integer("quiet_until");
  looks_in_setback_ = state.integer("looks_in_setback");
  hard_batches_ = state.integer("hard_batches");
  hardest_ = state.number("hardest");
  proven_rate_ = state.number("proven_rate");
  highest_rate_ = state.number("highest_rate");
  state.read("given_rate", given_rate);
  rates_.load(state.object("rates"));
  samples.load(state.object("samples"));
  for (const Json& entry : state.array("trail")) {
    const Fields mark(entry);
    trail[mark.integer("batch")] = mark.number("loss");
  }
}

}  // namespace spikeguard
