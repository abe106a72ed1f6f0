#include "decide/course.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "detector/saved_fields.hpp"

namespace spikeguard {
namespace {

// Blocks are short at first, so that the run has a level to compare with from its first steps.
constexpr std::array first_block_lengths{4, 4, 8};

// A stretch counts as worse beyond this many strays of a block, and this share of the level.
constexpr double strays_allowed = 4;
constexpr double share_allowed = 0.01;

// Ruin is a multiple of the untrained level. It is the larger the noisier the signal is and the
// longer the rise took, because the noisy losses of reinforcement learning grow slowly in good
// health.
constexpr double least_ruin = 3;
constexpr double most_ruin = 1000;
constexpr double doubt_per_noise = 3;
// It must last this many values. A fall by this share from one block to the next is a recovery.
constexpr std::int64_t ruin_patience = 32;
constexpr double recovery_share = 0.2;

// The lower one of an even count, which a single wild value cannot be.
double lower_median(std::span<double> values) {
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

double allowance(double level, double stray) {
  return std::max(strays_allowed * stray, share_allowed * std::abs(level));
}

}  // namespace

void Course::push(double value, std::int64_t batch) {
  if (filled_ == 0) block_batch_ = batch;
  block_[filled_++] = value;
  if (!has_start_) start_ = allowed_ = find_start();
  const bool is_short = blocks_ < std::ssize(first_block_lengths);
  if (filled_ >= (is_short ? first_block_lengths[blocks_] : block_length)) close_block();
}

double Course::find_start() const {
  auto first = block_;
  const auto values = std::span(first).first(filled_);
  // Only the very first value has met no update, and the first update may be the bad one.
  const bool jumps =
      filled_ > 1 && values[0] > 0 && std::ranges::min(values.subspan(1)) > least_ruin * values[0];
  return jumps ? values[0] : lower_median(values);
}

void Course::close_block() {
  std::array<double, block_length> steps{};
  for (std::int64_t i = 1; i < filled_; ++i) steps[i - 1] = std::abs(block_[i] - block_[i - 1]);
  const double noise = lower_median(std::span(steps).first(filled_ - 1));
  const double level = lower_median(std::span(block_).first(filled_));
  const double previous = blocks_ > 0 ? levels_[(blocks_ - 1) % stretch_blocks] : level;
  levels_[blocks_++ % stretch_blocks] = level;
  const auto recent = std::span(levels_).first(std::min<std::int64_t>(blocks_, stretch_blocks));
  const double stretch =
      std::accumulate(recent.begin(), recent.end(), 0.0) / static_cast<double>(recent.size());

  if (blocks_ == 1) {
    best_ = low_ = std::exchange(has_start_, true) ? level : start_;
    allow(best_);
    good_batch_ = block_batch_;
    low_batch_ = block_batch_;
    stray_ = best_stray_ = noise / 2;
  }
  compare_with_best(level, stretch, noise);
  look_for_rise(level, stretch);
  look_for_ruin(level, previous);

  // The mean distance of two normal values is 1.13 deviations. A steep fall is progress, not noise.
  const double move = std::abs(level - previous) / 1.13;
  const double strayed = level < previous && level < best_ ? std::min(move, noise) : move;
  if (blocks_ > 1) {
    stray_ += (strayed - stray_) / static_cast<double>(std::min<std::int64_t>(blocks_, 32));
  }
  filled_ = 0;
}

void Course::compare_with_best(double level, double stretch, double noise) {
  // The scatter grows with a rising level, which must not excuse the rise.
  const double allowed = allowance(best_, best_stray_);
  const bool is_near = level - best_ <= allowed && stretch - best_ <= allowed / 2;
  unwell_blocks_ = is_near ? 0 : unwell_blocks_ + 1;
  const double share = noise < std::abs(level) ? noise / std::abs(level) : 1;
  noise_ += (share - noise_) / static_cast<double>(std::min<std::int64_t>(blocks_, 4));
  if (is_near || blocks_ <= std::ssize(first_block_lengths)) good_noise_ = noise_;
  if (!is_near) return;
  good_batch_ = block_batch_;
  // A stretch of a few blocks may have been lucky.
  if (stretch >= best_ && blocks_ > stretch_blocks) return;
  best_ = stretch;
  best_stray_ = stray_;
  rises_since_best_ = 0;
}

void Course::look_for_rise(double level, double stretch) {
  const bool is_young = blocks_ <= stretch_blocks;
  if (hush_ > 0 || stretch <= low_ || (is_young && is_well())) {
    hush_ = std::max<std::int64_t>(hush_ - 1, 0);
    low_ = stretch;
    low_batch_ = block_batch_;
    return;
  }
  // A young run's noise is not known yet, but twice the untrained level is no noise.
  const double limit =
      is_young ? allowed_ + std::max(size(), usual_size) : low_ + allowance(low_, stray_);
  const double now = is_young ? level : stretch;
  if (now > limit) rise_ = {.level = now, .from = low_, .limit = limit, .since_batch = low_batch_};
}

void Course::look_for_ruin(double level, double previous) {
  // Noise that shrinks as a share of a rising level is not that of a loss that grows as a whole.
  const double noise = best_ > 0 && good_noise_ < 0.5 ? std::min(good_noise_, noise_) : good_noise_;
  const double factor =
      std::clamp(std::pow(static_cast<double>(unwell_blocks_), doubt_per_noise * noise), least_ruin,
                 most_ruin);
  const double limit = allowed_ + ((factor - 1) * std::max(size(), usual_size));
  ruinous_values_ = level > limit ? ruinous_values_ + filled_ : 0;
  const bool recovers = previous - level > recovery_share * (previous - best_);
  if (ruinous_values_ < ruin_patience || recovers) return;
  rise_ = {level, best_, limit, good_batch_, true};
}

void Course::note_reported_rise() {
  // The block that is being filled has values from before the rise.
  hush_ = stretch_blocks + 1;
  ++rises_since_best_;
}

void Course::accept_rise() {
  if (!rise_) return;
  if (rise_->is_ruin) allow(rise_->level);
  rise_.reset();
  note_reported_rise();
}

void Course::allow(double level) { allowed_ = std::max(allowed_, level); }

void Course::start_again() {
  Course fresh;
  fresh.has_start_ = has_start_;
  fresh.start_ = start_;
  fresh.allowed_ = allowed_;
  fresh.good_batch_ = good_batch_;
  *this = fresh;
}

void Course::forget_start() {
  start_again();
  has_start_ = false;
}

double Course::size() const { return std::max(std::abs(start_), std::abs(allowed_)); }

template <class Self, class Visit>
void Course::for_each_field(Self& self, Visit visit) {
  visit("block_batch", self.block_batch_);
  visit("blocks", self.blocks_);
  visit("stray", self.stray_);
  visit("has_start", self.has_start_);
  visit("start", self.start_);
  visit("allowed", self.allowed_);
  visit("best", self.best_);
  visit("best_stray", self.best_stray_);
  visit("noise", self.noise_);
  visit("good_noise", self.good_noise_);
  visit("unwell_blocks", self.unwell_blocks_);
  visit("good_batch", self.good_batch_);
  visit("rises_since_best", self.rises_since_best_);
  visit("low", self.low_);
  visit("low_batch", self.low_batch_);
  visit("hush", self.hush_);
  visit("ruinous_values", self.ruinous_values_);
}

Json Course::save() const {
  Json state{{"block", saved_numbers(std::span(block_).first(filled_))},
             {"levels", saved_numbers(levels_)}};
  for_each_field(*this, [&](const char* key, auto value) { state[key] = value; });
  if (rise_) {
    state["rise"] = {{"level", rise_->level},
                     {"from", rise_->from},
                     {"limit", rise_->limit},
                     {"since_batch", rise_->since_batch},
                     {"is_ruin", rise_->is_ruin}};
  }
  return state;
}

void Course::load(const Fields& state) {
  for_each_field(*this, [&](const char* key, auto& value) { read_saved(state, key, value); });
  constexpr double any_size = std::numeric_limits<double>::max();
  const std::vector<double> block = read_saved_numbers(state, "block", any_size);
  if (block.size() >= block_length) state.refuse("block", "a list of at most 15 numbers");
  filled_ = std::ranges::copy(block, block_.begin()).out - block_.begin();
  const std::vector<double> levels = read_saved_numbers(state, "levels", any_size);
  if (levels.size() != stretch_blocks) state.refuse("levels", "a list of 8 numbers");
  std::ranges::copy(levels, levels_.begin());
  rise_.reset();
  if (!state.has("rise")) return;
  const Fields rise = state.object("rise");
  rise_ = {rise.number("level"), rise.number("from"), rise.number("limit"),
           read_saved_count(rise, "since_batch"), rise.boolean("is_ruin")};
}

}  // namespace spikeguard
