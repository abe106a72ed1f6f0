#include "guard/state_review.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "guard/guard_internals.hpp"

namespace spikeguard {

using detail::Held;
using detail::Part;
using Kind = RecoveryLine::Kind;

constexpr int most_for_growth = 3;
constexpr int inquiries_on_new_data = 3;
constexpr double most_early_growth = 4;
// Stored records are matched against these two, so their words must stay.
constexpr std::string_view stalled = "it has stalled";
constexpr std::string_view no_better = "a lower rate has done no better on the same batches";

StateReview::StateReview(Guard& guard, Communicator& communicator, detail::Adapter& adapter,
                         const RestorePoints& points, const double& experiments)
    : guard_(guard),
      communicator_(communicator),
      adapter_(adapter),
      points_(points),
      experiments_(experiments),
      progress_(*GuardInternals::progress(guard)),
      record_(GuardInternals::record(guard)) {}

void StateReview::tell(const std::string& text) const {
  detail::report(communicator_, guard_.options(), text);
}

void StateReview::begin_batch(bool in_place) {
  in_place_ = in_place;
  const Position& position = guard_.position();
  const Exclusions& record = record_.exclusions();
  batch_ = position.batch;
  follows_ = batch_ < record.covered_until() || !detail::may_intervene(guard_.options());
  const Snapshots& snapshots = points_.snapshots();
  std::optional<std::int64_t> point = snapshots.fresh_batch();
  // With no room in memory, the looks go on, and a return goes to a checkpoint.
  if (!point && snapshots.batches().empty() && Progress::is_time_to_look(position.step))
    point = batch_;
  if (!point || *point <= progress_.newest_point()) return;
  // A run that was well when it stopped needs weights to compare again, and has no others.
  const bool has_resumed_well =
      snapshots.slot_at(*point) && !oldest_trusted_slot() && progress_.is_well();
  using enum Progress::Trust;
  const bool has_returned = record.recovery_at(Kind::go_back, *point) != nullptr;
  progress_.offer(*point, position.step,
                  has_returned       ? with_its_level
                  : has_resumed_well ? at_once
                                     : if_earned);
  growth_.note(*point, adapter_.weight_sizes(), snapshots.batches());
}

void StateReview::forget() {
  inquiry_.reset();
  worse_on_new_data_ = 0;
  known_.reset();
  has_hard_batch_ = false;
  first_to_move_.clear();
}

Trials::Slot StateReview::anchor_slot() const {
  if (progress_.trusted().empty()) return std::nullopt;
  return points_.snapshots().slot_at(progress_.trusted().back().batch);
}

Trials::Slot StateReview::oldest_slot() const {
  const Snapshots& snapshots = points_.snapshots();
  if (const auto slot = oldest_trusted_slot()) return slot;
  return snapshots.batches().size() > 1 ? snapshots.slot_at(snapshots.batches().front())
                                        : std::nullopt;
}

Trials::Slot StateReview::oldest_trusted_slot() const {
  for (const Progress::Point& point : progress_.trusted()) {
    if (const auto slot = points_.snapshots().slot_at(point.batch)) return slot;
  }
  return std::nullopt;
}

std::optional<KnownBatch> StateReview::known_batch() const {
  if (!known_) return std::nullopt;
  return KnownBatch{known_->loss, points_.snapshots().slot_at(known_->batch)};
}

RecoverySummary StateReview::summary() const {
  return sum_up_recovery(record_.exclusions(), guard_.options().recovery, guard_.position().batch,
                         experiments_);
}

// Each applied batch

double StateReview::value_sign() const {
  const GuardOptions& options = guard_.options();
  const std::string& signal = options.recovery.signal;
  return (signal.empty() ? options.loss : options.signals.at(signal)).detector.mode == Mode::max
             ? -1
             : 1;
}

std::optional<double> StateReview::value_to_follow(const Verdict& verdict) const {
  const std::string& signal = guard_.options().recovery.signal;
  double value = verdict.loss;
  if (!signal.empty()) {
    value = std::ranges::find(guard_.readings(), signal, &Reading::signal)
                ->value.value_or(not_measured);
  }
  return std::isfinite(value) ? std::optional(value_sign() * value) : std::nullopt;
}

bool StateReview::is_on_the_trail() const {
  return batch_ == 0 || std::has_single_bit(static_cast<std::uint64_t>(batch_));
}

bool StateReview::only_learns() const {
  return !progress_.will_look() && !inquiry_ && !(follows_ && is_on_the_trail());
}

// A record that was written under another recipe must not keep the guard from judging this one.
void StateReview::follow_trail(const Verdict& verdict) {
  if (!is_on_the_trail()) return;
  progress_.trail[batch_] = verdict.loss;
  const auto ends = record_.exclusions().recoveries(Kind::reached);
  if (ends.empty() || ends.back()->batch <= batch_ || !ends.back()->trail.contains(batch_)) return;
  const double then = ends.back()->trail.at(batch_);
  if (!(std::abs(verdict.loss - then) > 1e-4 * std::abs(then))) return;
  part_from_record(
      fmt::format("the loss is {:.6g} where the run on record had {:.6g}", verdict.loss, then));
}

// A run that parts late has only drifted off, as under kernels that are not deterministic.
void StateReview::part_from_record(const std::string& why) {
  constexpr std::int64_t early = 16;
  const Exclusions& record = record_.exclusions();
  if (record.covered_until() <= batch_ + 1) return;
  set_cap(batch_ <= early ? std::nullopt : record.cap_at(batch_),
          fmt::format("{}, so this is another run, and {}", why, judged_anew));
  take_back_exclusions("this is another run");
  follows_ = !detail::may_intervene(guard_.options());
}

void StateReview::keep_batches(const Verdict& verdict, Trials& trials, bool is_hardest) {
  if (is_hardest) trials.measure();
  const std::vector<detail::Losses>& losses = trials.pass().losses;
  if (verdict.dropped_samples > 0 || losses.empty()) return;
  if (is_hardest) {
    const auto hardest =
        std::ranges::max_element(losses, {}, [](const auto& each) { return mean_of(each); });
    trials.batch().keep(Held::hard, hardest - losses.begin());
    has_hard_batch_ = true;
  }
  if ((known_ && !progress_.will_look()) || !verdict.events.empty() || trials.is_adopted()) return;
  trials.keep_as_known();
  known_ = {mean_of(losses.front()), progress_.will_look() ? progress_.newest_point() : batch_};
}

void StateReview::review(Verdict& verdict, Trials* trials) {
  if (!detail::may_intervene(guard_.options())) return;
  if (GuardInternals::findings(guard_).is_announced) {
    progress_.start_again();
    forget();
  }
  follow_trail(verdict);
  const auto value = value_to_follow(verdict);
  const bool is_hardest = value && progress_.learn(*value);
  if (trials != nullptr) keep_batches(verdict, *trials, is_hardest);
  if (!value) return;

  const std::int64_t step = guard_.position().step - 1;
  const bool can_compare = trials != nullptr && guard_.options().recovery.signal.empty();
  std::optional<Verdict> back;
  const bool is_in_trouble = verdict.cause == Cause::state || (inquiry_ && inquiry_is_sudden_);
  if (progress_.will_look()) back = look(step, can_compare, is_in_trouble);
  if (!can_compare || !anchor_slot()) inquiry_.reset();
  if (!back && inquiry_) back = go_on_inquiring(step, *trials);
  if (!back) return;
  back->stop = verdict.stop;
  verdict = std::move(*back);
}

std::optional<Verdict> StateReview::look(std::int64_t step, bool can_compare, bool is_in_trouble) {
  const std::int64_t point = progress_.newest_point();
  const bool may_rise = guard_.options().loss.on_level_shift == Action::observe &&
                        guard_.options().recovery.signal.empty();
  const bool only_follows = follows_ || may_rise;
  const auto probation = can_compare && anchor_slot() && !only_follows
                             ? probation_at(batch_, progress_, record_.exclusions())
                             : std::nullopt;
  std::optional<Inquiry> called_for =
      progress_.look(step, is_in_trouble || (probation && probation->holds_the_anchor),
                     [&](const Progress::Point& since) { return growth_since(since); });
  if (auto back = only_follows ? std::nullopt : review_the_start(step)) return back;
  if (progress_.is_well() || (called_for && only_follows)) {
    accept(step);
    return std::nullopt;
  }
  const Progress::Point anchor = progress_.trusted().back();
  if (first_to_move_.empty())
    first_to_move_ = growth_.most_changed(anchor.batch, growth_.at(point), 1.25);
  const bool is_due = probation && probation->calls_for_inquiry && !progress_.is_put_off(step);
  if (probation && (called_for ? !called_for->has_grown() : is_due)) called_for.emplace(0);
  if (!called_for || inquiry_) return std::nullopt;
  if (can_compare && anchor_slot()) {
    inquiry_ = std::move(called_for);
    inquiry_is_sudden_ = false;
    return std::nullopt;
  }
  const bool is_damaged = progress_.has_clear_setback() ||
                          (called_for->has_grown() && progress_.level() > progress_.best());
  if (is_damaged && !is_of_the_data(setback())) {
    auto back = go_back({batch_, anchor}, setback(), "it has not come back by itself", false);
    if (back) return back;
  }
  if (is_damaged || progress_.is_stale(step)) accept(step);
  return std::nullopt;
}

double StateReview::growth_since(const Progress::Point& point) {
  std::array sum{growth_.between(point.batch, progress_.newest_point())};
  communicator_.sum(sum);
  return std::exp(sum[0] / communicator_.size());
}

// Under a rate that is too high from the first steps on, the loss never gets worse: it only stays
// at what any model reaches. No older weights are better, so the experiment is to train on the same
// batches once more under a cap, which stays only if that does better.
std::optional<Verdict> StateReview::review_the_start(std::int64_t step) {
  const Exclusions& record = record_.exclusions();
  const auto lines = record.steering();
  const RecoveryLine* last =
      lines.empty() || lines.back()->cause == Cause::recipe ? nullptr : lines.back();
  if (last != nullptr && last->kind != Kind::go_back) return std::nullopt;
  if (last != nullptr && last->note.starts_with(stalled)) {
    // An inquiry ends up to 8 batches after its look. The first looks see too few to tell.
    const std::int64_t place = same_place_again(*last);
    const bool is_the_test = step >= 32 && batch_ <= place && batch_ + 8 > place;
    if (is_the_test &&
        !(progress_.level() < value_sign() * last->event.value - (0.01 * progress_.scale()))) {
      set_cap(cap_before_last_return(record), std::string(no_better));
    }
    if (batch_ <= place) return std::nullopt;
  }
  if (!progress_.has_stalled_at_the_start(step)) return std::nullopt;
  const Progress::Point first = progress_.trusted().front();
  const double growth = growth_since(first);
  if (growth <= most_early_growth) return std::nullopt;
  Event event = setback();
  event.since_batch = first.batch;
  event.expected = not_measured;
  return go_back(
      {.batch = batch_, .better = first, .early_growth = growth}, event,
      fmt::format("{} lately, while the weights grew {:.2g} times in size", stalled, growth),
      false);
}

void StateReview::inquire_at_once() {
  if (inquiry_) return;
  inquiry_.emplace(0.1 * progress_.scale());
  inquiry_is_sudden_ = true;
}

std::optional<Verdict> StateReview::go_on_inquiring(std::int64_t step, Trials& trials) {
  using enum Inquiry::Answer;
  Inquiry& inquiry = inquiry_.value();
  const Progress::Point anchor = progress_.trusted().back();
  trials.measure();
  const double older_loss = trials.mean_over_ranks(trials.evaluate_plan(anchor_slot()));
  const double loss = trials.mean_over_ranks(trials.own_loss());
  trials.log_probe(loss, older_loss);
  Inquiry::Answer answer = inquiry.add(loss, older_loss);
  if (answer == open) return std::nullopt;
  const bool anchor_is_poor = inquiry.mean_then() > progress_.best() + (progress_.scale() / 8);
  if (anchor_is_poor && !has_moving_data(record_.exclusions()) &&
      finds_a_better_anchor(trials, older_loss)) {
    inquiry_ = inquiry.anew();
    return std::nullopt;
  }
  // The model may have paid with the common batches for a rare kind that none of these was.
  if (const double share = progress_.share_of_hard(step);
      answer == worse && has_hard_batch_ && share > 0) {
    const double now = mean_of(trials.evaluate(Part{.held = Held::hard}).value());
    const double then = mean_of(trials.evaluate(Part{.held = Held::hard}, anchor_slot()).value());
    const double gain = std::min(trials.mean_over_ranks(now - then), 0.0);
    if (!inquiry.is_worse_with(gain * share)) answer = well;
  }
  // Where the data changes, the latest weights are the most at a loss, until they adapt.
  const Exclusions& record = record_.exclusions();
  const bool may_be_the_data =
      answer == worse && !inquiry_is_sudden_ &&
      (inquiry.mean_then() > progress_.best() + (progress_.scale() / 4) || has_moving_data(record));
  if (may_be_the_data && ++worse_on_new_data_ < inquiries_on_new_data) answer = doubtful;
  const Damage damage{batch_, anchor, inquiry_is_sudden_};
  // Growth alone is too weak a sign to go on cutting the rate for.
  if (answer == grown &&
      (plan_return(damage, progress_, record).attempt > most_for_growth ||
       std::ranges::count(record.steering(), no_better, &RecoveryLine::note) > 0)) {
    answer = well;
  }
  if (answer == worse || answer == grown) {
    const std::string why =
        answer == worse
            ? fmt::format(
                  "the weights of batch {} do better on the same {} batches, by {:.3g} on average",
                  anchor.batch, inquiry.count(), inquiry.mean())
            : fmt::format("{} lately, while the weights more than doubled since batch {}", stalled,
                          anchor.batch);
    Event event = setback();
    if (answer == worse) {
      event.expected = inquiry.mean_then();
      event.value = event.expected + inquiry.mean();
    }
    const bool is_grave = inquiry.mean() > progress_.scale();
    if (auto back = go_back(damage, event, why, is_grave)) return back;
  }
  inquiry_.reset();
  if (inquiry_is_sudden_) return std::nullopt;
  answer == doubtful ? progress_.put_off(step) : accept(step);
  return std::nullopt;
}

// Where even the anchor does badly on today's data, either that has changed, or the level lagged
// and the anchor holds the damage already.
bool StateReview::finds_a_better_anchor(Trials& trials, double loss_of_anchor) {
  const std::vector<Progress::Point> points = progress_.trusted();
  for (auto point = points.rbegin() + 1; point != points.rend(); ++point) {
    const auto slot = points_.snapshots().slot_at(point->batch);
    if (!slot) continue;
    if (trials.mean_over_ranks(trials.evaluate_plan(slot)) <
        loss_of_anchor - (progress_.scale() / 10)) {
      progress_.distrust_after(point->batch);
      return true;
    }
  }
  return false;
}

void StateReview::accept(std::int64_t step) {
  progress_.accept(step);
  worse_on_new_data_ = 0;
  inquiry_.reset();
  first_to_move_.clear();
  const Exclusions& record = record_.exclusions();
  const std::optional<double> cap = record.cap_at(batch_);
  if (follows_ || !cap || !has_earned_a_lift(batch_, progress_, record)) return;
  set_cap(lifted(*cap, progress_), "the run has long been well");
}

Event StateReview::setback() const {
  const std::string& signal = guard_.options().recovery.signal;
  return {.kind = EventKind::drift,
          .signal = signal.empty() ? std::string(loss_name) : signal,
          .batch = batch_,
          .since_batch = progress_.trusted().back().batch,
          .value = value_sign() * progress_.level(),
          .expected = value_sign() * progress_.best(),
          .limit = not_measured,
          .ranks = all_ranks(communicator_.size())};
}

}  // namespace spikeguard
