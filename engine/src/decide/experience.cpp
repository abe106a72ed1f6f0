#include "decide/experience.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "detector/saved_fields.hpp"

namespace spikeguard {
namespace {

// An order of magnitude: what lies within it of a value is like that value.
constexpr double alike = 10;
// A recurring value is reported again beyond this multiple of those before it.
constexpr double same = 3;
// Gross is two orders beyond all that the run has met, and three for the wilder gradient norm.
constexpr double gross_loss = 100;
constexpr double gross_gradient = 1000;
// It takes less for a new level than for a hard batch.
constexpr double gross_level = 30;
// Sizes further apart than this say nothing of each other: neither the usual size of a tiny signal,
// nor the start of one that has since fallen that far.
constexpr double far_apart = 1000;
// A level up to this multiple of the start, or of an announced one, shows no damage.
constexpr double near_meant = 1.5;

// As in the detector, a level is the fourth flagged value in a row.
constexpr std::int64_t before_a_level = 3;
// Values that are known to recur also come in short rows, so more of them make a level.
constexpr std::int64_t known_before_a_level = 15;
// A detector's limit is wide or absent for this many values.
constexpr std::int64_t young_values = 32;

// The batch that a detector judged `age` values ago. Skipped batches were judged; others not.
std::int64_t batch_of_age(std::int64_t batch, std::int64_t age, const Exclusions& exclusions) {
  for (; age > 0 && batch > 0; --age) {
    batch = exclusions.skip_at(batch - 1) != nullptr ? batch - 1 : exclusions.trained_before(batch);
  }
  return std::max<std::int64_t>(batch, 0);
}

bool is_jump(const Judgement& judgement) {
  return judgement.event == EventKind::spike || judgement.event == EventKind::level_shift;
}

}  // namespace

Experience::Experience(const Signal& signal)
    : signal_(signal),
      is_loss_(signal.name == loss_name),
      is_gradient_(signal.name == grad_norm_name),
      is_on_(signal.options.detector.rule == Rule::adaptive),
      // A spike of the gradient alone is less often hard data, so it is reported for longer.
      spikes_(is_gradient_ ? 2 * Recurrence::enough : Recurrence::enough),
      own_spikes_(spikes_) {}

// Bounded, so that sums and multiples stay finite.
double Experience::inside(double value) const {
  return std::clamp(worse_direction(signal_.options.detector.mode) * value, -1e300, 1e300);
}

bool Experience::is_like_the_level(double value) const {
  return excess(value) <= (alike - 1) * std::abs(level_);
}

double Experience::size(const Recurrence& spikes) const {
  const double now = std::abs(level_);
  const double long_behind = touches_zero_ ? course_.size() : far_apart * std::max(now, usual_size);
  const double met = std::max(std::min(course_.size(), long_behind), now);
  // Bounded, or garbage that grows as it recurs would raise the measure without end.
  return std::max(met, std::min(spikes.ceiling(clock_), alike * std::max(met, usual_size)));
}

double Experience::gross_excess(const Recurrence& spikes, bool lasts) const {
  // Nothing but zeros says little of the size to come.
  const double met = size(spikes) > 0 ? size(spikes) : far_apart * usual_size;
  if (is_gradient_) return gross_gradient * std::max(met, usual_size);
  const double least = lasts && !touches_zero_ ? std::min(usual_size, far_apart * met) : usual_size;
  return std::max((lasts ? gross_level : gross_loss) * std::max(met, least), usual_size);
}

bool Experience::is_gross(double value, const Recurrence& spikes, bool lasts) const {
  // A user who chose to train on every spike, or to clip it, gets just that.
  const bool trains_on_all = signal_.options.on_spike.value_or(Action::skip) < Action::skip;
  return !trains_on_all && !is_changing_ && trained_ > 0 &&
         excess(value) > gross_excess(spikes, lasts);
}

bool Experience::gives_back_little(double value) const {
  return excess(value) <= (course_.start() - level_) / alike &&
         (is_like_the_level(value) || excess(value) <= usual_size);
}

bool Experience::is_slight(double value, const Judgement& judgement) const {
  // After nothing but one value there is no margin, and any other value would be a spike.
  if (judgement.limit == judgement.expected) return true;
  if (touches_zero_ && excess(value) <= usual_size) return true;
  if (is_gradient_) return is_like_the_level(value) || inside(value) <= course_.start();
  return is_like_the_level(value) && gives_back_little(value);
}

bool Experience::is_slight_beside_ordinary_gradient(double value) const {
  return is_on_ && !signal_.options.on_spike && is_like_the_level(value) &&
         inside(value) < course_.start();
}

Grade Experience::grade_spike(double value, const Judgement& judgement,
                              const Recurrence& spikes) const {
  if (signal_.options.on_spike) return Grade::unusual;
  // Hard data would show in the loss or on other ranks too.
  const bool may_be_data = !is_gradient_ || !spikes.is_of_one_rank();
  const double ceiling = spikes.ceiling(clock_);
  if (may_be_data && excess(value) <= same * ceiling) {
    if (spikes.is_known(clock_)) return Grade::known;
    if (spikes.is_frequent(clock_)) return Grade::recurring;
  }
  const bool recurs = may_be_data && spikes.recurs(clock_) && excess(value) <= alike * ceiling;
  return recurs || is_slight(value, judgement) ? Grade::mild : Grade::unusual;
}

Grade Experience::grade_rise(double value, const Judgement& judgement) const {
  const bool is_level = judgement.event == EventKind::level_shift;
  const SignalOptions& options = signal_.options;
  if (is_level ? options.on_level_shift.has_value() : options.on_drift != Action::observe) {
    return Grade::unusual;
  }
  // Rises that add up are no sawtooth, however often they come.
  const bool made_up_for = !is_loss_ || course_.rises_since_best() < 2;
  if (made_up_for && inside(value) - inside(judgement.expected) <= same * rises_.ceiling(clock_)) {
    if (rises_.is_known(clock_)) return Grade::known;
    if (rises_.is_frequent(clock_)) return Grade::recurring;
  }
  // Training on hard data can set the easy batches back, which then stay far below the hard ones.
  const bool adapts =
      spikes_.is_known(clock_) && in_row_ > 0 && same * row_low_ < spikes_.ceiling(clock_);
  return is_level && (adapts || gives_back_little(value)) ? Grade::mild : Grade::unusual;
}

MeanScore Experience::grade_mean(double value, const Judgement& judgement) const {
  MeanScore mean{value, judgement};
  if (!is_on_ || (!judgement.event && trained_ >= young_values)) return mean;

  // A detector that the user has made more lenient is not overruled.
  const DetectorOptions& detector = signal_.options.detector;
  const bool overrules = trained_ < young_values && !detector.atol && !detector.rtol &&
                         detector.warmup <= DetectorOptions{}.warmup &&
                         detector.threshold <= DetectorOptions{}.threshold;
  const bool lasts = in_row_ >= before_a_level;
  if ((overrules || is_jump(judgement)) && is_gross(value, spikes_, lasts)) {
    if (!is_jump(judgement)) {
      const double worse = worse_direction(detector.mode);
      // A gradient is clipped to the limit, so that has to be an ordinary size.
      const double margin = is_gradient_ ? size(spikes_) : gross_excess(spikes_, lasts);
      mean.judgement = {.expected = worse * level_,
                        .limit = worse * (level_ + margin),
                        .score = std::numeric_limits<double>::infinity()};
    }
    const bool is_level = lasts && !row_was_a_level_;
    mean.judgement.event = is_level ? EventKind::level_shift : EventKind::spike;
    mean.judgement.age = is_level ? in_row_ : 0;
    mean.grade = Grade::gross;
  } else if (judgement.event == EventKind::spike) {
    mean.grade = grade_spike(value, judgement, spikes_);
  } else if (judgement.event) {
    if (is_jump(judgement)) mean.judgement.age = std::max(judgement.age, in_row_);
    mean.grade = grade_rise(value, judgement);
  }
  return mean;
}

Grade Experience::grade_own(double value, Judgement& judgement) const {
  if (!is_on_ || !is_jump(judgement)) return Grade::unusual;
  const bool is_level = judgement.event == EventKind::level_shift;
  if (is_gross(value, own_spikes_, is_level)) {
    judgement.event = EventKind::spike;
    judgement.age = 0;
    return Grade::gross;
  }
  if (is_level && signal_.options.on_level_shift) return Grade::unusual;
  if (is_level && gives_back_little(value) && !own_spikes_.is_known(clock_)) return Grade::mild;
  return grade_spike(value, judgement, own_spikes_);
}

bool Experience::teaches_detector(const MeanScore& mean) const {
  if (mean.grade == Grade::gross) return false;
  const bool is_known_spike =
      mean.grade == Grade::known && mean.judgement.event == EventKind::spike;
  return !is_known_spike || in_row_ == 0 || in_row_ > known_before_a_level - before_a_level;
}

bool Experience::has_lasted() const { return std::max(in_row_, own_in_row_) >= before_a_level; }

bool Experience::is_steady_step(double value) const {
  const double spread = same * (1 + (alike * course_.noise()));
  return in_row_ > 0 && course_.is_steady() &&
         std::max(row_high_, excess(value)) <= spread * std::min(row_low_, excess(value));
}

bool Experience::is_at_a_meant_level() const {
  return level_ <= near_meant * std::max({std::abs(course_.start()), announced_, usual_size});
}

bool Experience::is_moderate(double value) const {
  return excess(value) <= alike * std::max(size(spikes_), usual_size);
}

Onset Experience::onset(std::int64_t batch, std::int64_t age, const Exclusions& exclusions) const {
  const auto remembered = std::min(clock_, std::ssize(batches_));
  const auto batch_ago = [&](std::int64_t values) {
    return values == 0 ? batch : batches_[(clock_ - values) % std::ssize(batches_)];
  };
  // Excluded batches leave gaps in any signal, but not between every two of its values.
  std::int64_t spacing = remembered > 0 ? max_batch : 1;
  for (std::int64_t ago = 0; ago < remembered; ++ago) {
    spacing = std::min(spacing, batch_ago(ago) - batch_ago(ago + 1));
  }
  const auto batch_at = [&](std::int64_t ago) {
    if (spacing <= 1) return batch_of_age(batch, ago, exclusions);
    if (ago <= remembered) return batch_ago(ago);
    const std::int64_t mean_spacing = (batch - batch_ago(remembered)) / remembered;
    return std::max<std::int64_t>(batch - (std::min(ago, clock_) * mean_spacing), 0);
  };
  return {batch_at(age), batch_at(age + 1), spacing > 1};
}

std::optional<Course::Rise> Experience::rise() const {
  if (!is_on_ || !is_loss_ || !course_.rise()) return std::nullopt;
  Course::Rise rise = *course_.rise();
  const DetectorOptions& detector = signal_.options.detector;
  // The user's tolerances say which rise is too small to matter. Around zero, any share is.
  const double tolerance =
      std::max({detector.atol.value_or(0), detector.rtol.value_or(0) * std::abs(rise.from),
                touches_zero_ ? usual_size : 0});
  const double lenience = std::max(detector.threshold / DetectorOptions{}.threshold, 1.0);
  if (rise.level - rise.from <= std::max(tolerance, lenience * (rise.limit - rise.from)) ||
      clock_ < detector.warmup) {
    return std::nullopt;
  }
  for (double* each : {&rise.level, &rise.from, &rise.limit}) {
    *each *= worse_direction(detector.mode);
  }
  return rise;
}

void Experience::learn(std::int64_t batch, const MeanScore& mean,
                       std::span<const FlaggedValue> flagged, bool applied) {
  if (!mean.value || !std::isfinite(*mean.value)) return;
  const double value = *mean.value;
  if (applied) settle_rise();
  learn_own(flagged);
  if (applied || mean.judgement.event) learn_mean(mean, value);
  batches_[clock_++ % std::ssize(batches_)] = batch;
  if (!applied || mean.grade == Grade::gross) return;

  // A signal that has only been zero has not started yet.
  if (value != 0 && course_.size() == 0) course_.forget_start();
  course_.push(inside(value), batch);
  ++trained_;
  touches_zero_ = touches_zero_ || (value <= 0 && signal_.options.detector.mode == Mode::min);
  const double expected = mean.judgement.expected;
  if (is_changing_) announced_ = std::max(announced_, inside(value));
  if (std::exchange(is_changing_, false) || std::isnan(expected) ||
      (mean.judgement.event && mean.judgement.event != EventKind::spike)) {
    level_ = inside(value);
  } else {
    level_ = trained_ <= before_a_level + 1 ? course_.start() : inside(expected);
  }
}

// A rise that the user's lenience kept from being reported has to go on adding up.
void Experience::settle_rise() {
  if (is_loss_ && !rise()) {
    course_.put_off_rise();
  } else {
    course_.accept_rise();
  }
}

void Experience::learn_own(std::span<const FlaggedValue> flagged) {
  const FlaggedValue* worst = nullptr;
  for (const FlaggedValue& flag : flagged) {
    if (!flag.rank || flag.signal != signal_.name || !std::isfinite(flag.value)) continue;
    if (worst == nullptr || excess(flag.value) > excess(worst->value)) worst = &flag;
  }
  if (worst == nullptr) {
    own_in_row_ = 0;
    return;
  }
  const int rank = worst->rank.value_or(0);
  own_in_row_ = rank == own_rank_ ? own_in_row_ + 1 : 1;
  own_rank_ = rank;
  // A row of values is one sighting. On many ranks, though, some rank has one in every batch.
  if (own_in_row_ > 1 || in_row_ > 0 || is_gross(worst->value, own_spikes_, false)) return;
  const double size = std::max(excess(worst->value), 0.0);
  own_spikes_.note({clock_, size, rank},
                   own_spikes_.is_frequent(clock_) && size <= same * own_spikes_.ceiling(clock_));
}

void Experience::learn_mean(const MeanScore& mean, double value) {
  const bool told = mean.grade == Grade::recurring;
  const bool is_gross_value = mean.grade == Grade::gross;
  const double size = std::max(excess(value), 0.0);
  // A threshold below the default also flags plain noise, which is no part of the run.
  const bool stands_out = told || mean.judgement.score > DetectorOptions{}.threshold;
  if (mean.judgement.event == EventKind::spike || is_gross_value) {
    if (in_row_ == 0 && !is_gross_value && stands_out) spikes_.note({clock_, size}, told);
    row_low_ = in_row_ == 0 ? size : std::min(row_low_, size);
    row_high_ = in_row_ == 0 ? size : std::max(row_high_, size);
    row_was_a_level_ = row_was_a_level_ || mean.judgement.event == EventKind::level_shift;
    ++in_row_;
    return;
  }
  // Hard batches that are there from the start pass under a young detector's wide limit.
  if (!mean.judgement.event && trained_ < young_values && spikes_.has_few() && level_ > 0 &&
      inside(value) > same * level_) {
    spikes_.note({clock_, size}, false);
  }
  if (mean.judgement.event) {
    if (is_jump(mean.judgement) && is_steady_step(value) && is_moderate(value) &&
        is_at_a_meant_level()) {
      course_.allow(inside(value));
    }
    const double rise = std::max(inside(value) - inside(mean.judgement.expected), 0.0);
    if (stands_out) rises_.note({clock_, rise}, told);
    // After a planned change, the course begins at the new level.
    if (!course_.is_fresh()) course_.note_reported_rise();
  }
  in_row_ = 0;
  row_was_a_level_ = false;
}

void Experience::accept_as_planned(double value) {
  course_.start_again();
  course_.allow(inside(value));
}

void Experience::recall_level(double level) {
  if (trained_ > 0 || !std::isfinite(level)) return;
  level_ = inside(level);
  course_.push(level_, 0);
  ++trained_;
}

void Experience::start_again() {
  course_.start_again();
  is_changing_ = true;
  in_row_ = own_in_row_ = 0;
  row_was_a_level_ = false;
}

template <class Self, class Visit>
void Experience::for_each_field(Self& self, Visit visit) {
  visit("clock", self.clock_);
  visit("trained", self.trained_);
  visit("level", self.level_);
  visit("announced", self.announced_);
  visit("touches_zero", self.touches_zero_);
  visit("is_changing", self.is_changing_);
  visit("in_row", self.in_row_);
  visit("row_low", self.row_low_);
  visit("row_high", self.row_high_);
  visit("row_was_a_level", self.row_was_a_level_);
  visit("own_in_row", self.own_in_row_);
  visit("own_rank", self.own_rank_);
}

Json Experience::save() const {
  Json state{{"larger_is_worse", signal_.options.detector.mode == Mode::min},
             {"batches", batches_},
             {"course", course_.save()},
             {"spikes", spikes_.save()},
             {"own_spikes", own_spikes_.save()},
             {"rises", rises_.save()}};
  for_each_field(*this, [&](const char* key, auto value) { state[key] = value; });
  return state;
}

void Experience::load(const Fields& state) {
  if (state.boolean("larger_is_worse") != (signal_.options.detector.mode == Mode::min)) return;
  for_each_field(*this, [&](const char* key, auto& value) { read_saved(state, key, value); });
  const Json& batches = state.array("batches");
  const auto is_batch = [](const Json& each) {
    return each.is_number_unsigned() && each <= max_batch;
  };
  if (batches.size() != batches_.size() || !std::all_of(batches.begin(), batches.end(), is_batch)) {
    state.refuse("batches", "a list of 8 batches");
  }
  batches.get_to(batches_);
  course_.load(state.object("course"));
  spikes_.load(state.object("spikes"));
  own_spikes_.load(state.object("own_spikes"));
  rises_.load(state.object("rises"));
}

}  // namespace spikeguard
