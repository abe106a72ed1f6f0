#include "spikeguard/guard.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "guard/guard_impl.hpp"
#include "guard/guard_internals.hpp"
#include "recovery/saved_state.hpp"

namespace spikeguard {
namespace {

GuardOptions without_recovery(GuardOptions options) {
  if (!options.recover) return options;
  throw InputError("recover needs the model, so give that option to TorchGuard or train");
}

}  // namespace

Guard::Guard(Communicator& communicator, GuardOptions options)
    : Guard(std::make_unique<Impl>(communicator, without_recovery(std::move(options)),
                                   real_files())) {}

Guard::Guard(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Guard::~Guard() = default;

const GuardOptions& Guard::options() const { return impl_->options; }

const Position& Guard::position() const { return impl_->position; }

bool Guard::is_excluded(std::int64_t batch) const { return impl_->exclusions().contains(batch); }

int Guard::rollbacks() const { return impl_->exclusions().rollback_count(); }

std::span<const Reading> Guard::readings() const { return impl_->own.readings(); }

void Guard::observe(double loss, double weight) { impl_->own.observe(loss_signal, loss, weight); }

void Guard::observe(std::string_view signal, double value, double weight) {
  const auto number = impl_->own.find(signal);
  if (!number) {
    throw InputError(
        fmt::format("the signal \"{}\" is not named in the option signals", printable(signal)));
  }
  impl_->own.observe(*number, value, weight);
}

void Guard::announce_change() { impl_->announces_change = true; }

void Guard::drop_batch(std::string_view reason) {
  impl_->own.forget();
  impl_->own.observe(loss_signal, 0, 0);
  impl_->drop_reason = reason;
}

Verdict Guard::check(const Attempt& attempt) { return GuardInternals::check(*this, attempt, {}); }

Verdict Guard::pass_over() { return impl_->pass_over(); }

Verdict Guard::end_of_data() { return impl_->end_of_data(); }

void Guard::end_epoch() { impl_->end_epoch(); }

void Guard::request_stop() noexcept { impl_->exchange.request_stop(); }

void Guard::meet() { impl_->exchange.meet(Call::meet, impl_->position.batch); }

void Guard::fail(std::string_view message) {
  GuardInternals::forget_batch(*this);
  impl_->exchange.meet(Call::fail, impl_->position.batch,
                       RankReport{.failure = std::string(message)});
  throw RankFailure(std::string(message));
}

void Guard::leave() noexcept {
  impl_->shared_record().secure_at_end();
  try {
    impl_->sum_up();
    impl_->exchange.meet(Call::leave, impl_->position.batch);
  } catch (...) {
    // The ranks that stay report it.
    return;
  }
}

void Guard::set_restore_points(std::vector<std::int64_t> batches) {
  std::ranges::sort(batches);
  impl_->restore_points = std::move(batches);
}

std::string Guard::save() const {
  Json state = state_frame(impl_->communicator.rank(), impl_->communicator.size(),
                           impl_->options.data_order, impl_->position, impl_->exclusions());
  impl_->sequence.save(state);
  if (impl_->announces_change) state["announces_change"] = true;
  const Json shown = data_order_json(impl_->shared_record().shown_order());
  if (!shown.empty()) state["shown_order"] = shown;
  state["signals"] = impl_->own.save();
  if (impl_->progress) state["progress"] = impl_->progress->save();
  return dump_json(state);
}

std::optional<std::string> Guard::why_outdated(std::string_view state) const {
  const Json json = parse_state(state);
  return why_state_is_outdated(Fields(json), impl_->exclusions());
}

void Guard::load(std::string_view state) {
  const Communicator& communicator = impl_->communicator;
  int saved_ranks = 0;
  try {
    const Json json = parse_state(state);
    const Fields fields(json);
    require_saved_order(fields, impl_->options.data_order);
    if (auto why = why_state_is_outdated(fields, impl_->exclusions())) {
      throw InputError(*why);
    }
    const Position position = saved_position(fields);
    const bool announces_change =
        fields.has("announces_change") && fields.boolean("announces_change");
    saved_ranks = fields.small_integer("rank_count");
    const bool is_mine =
        saved_ranks == communicator.size() && fields.small_integer("rank") == communicator.rank();
    const std::optional<DataOrder> shown = saved_shown_order(fields);
    Progress progress;
    if (fields.has("progress")) progress.load(fields.object("progress"));
    impl_->sequence.load(fields, [&] { impl_->own.load(fields.object("signals"), is_mine); });
    impl_->position = position;
    if (impl_->progress) impl_->progress = std::move(progress);
    impl_->announces_change = announces_change;
    if (shown) impl_->shared_record().learn_order(*shown);
  } catch (const InputError& error) {
    throw InputError(fmt::format("the saved state cannot be used: {}", error.what()));
  }
  if (saved_ranks != communicator.size()) {
    impl_->tell(fmt::format(
        "the state was saved on {} ranks and this run has {}, so the per-rank detectors warm up "
        "again",
        saved_ranks, communicator.size()));
  }
}

std::unique_ptr<Guard> GuardInternals::make(Communicator& communicator, GuardOptions options,
                                            Files& files) {
  return std::unique_ptr<Guard>(
      new Guard(std::make_unique<Guard::Impl>(communicator, std::move(options), files)));
}

Verdict GuardInternals::check(Guard& guard, const Attempt& attempt, const Ruling& ruling) {
  // The log may be the first to notice, and it cannot stop the other ranks.
  if (const auto& takeover = record(guard).takeover()) guard.fail(*takeover);
  return guard.impl_->check(attempt, ruling);
}

std::optional<detail::Forecast> GuardInternals::foresee(Guard& guard, const Gradients& gradients) {
  return guard.impl_->foresee(gradients);
}

void GuardInternals::take_tally(Guard& guard, const detail::Tally& tally) {
  guard.impl_->take_tally(tally);
}

Exchange& GuardInternals::exchange(const Guard& guard) { return guard.impl_->exchange; }

const Findings& GuardInternals::findings(const Guard& guard) {
  return guard.impl_->sequence.findings();
}

Progress* GuardInternals::progress(const Guard& guard) {
  std::optional<Progress>& progress = guard.impl_->progress;
  return progress ? &*progress : nullptr;
}

SharedRecord& GuardInternals::record(const Guard& guard) { return guard.impl_->shared_record(); }

Announcer& GuardInternals::announcer(const Guard& guard) { return guard.impl_->announcer; }

void GuardInternals::move_to(Guard& guard, const Position& position) {
  guard.impl_->position = position;
}

void GuardInternals::scan_state_with(Guard& guard,
                                     std::function<std::optional<std::string>()> scan) {
  guard.impl_->scan_state = std::move(scan);
}

const Course& GuardInternals::course_of_loss(const Guard& guard) {
  return guard.impl_->sequence.experience()[loss_signal].course();
}

void GuardInternals::doubt_weights(Guard& guard) { guard.impl_->doubts_weights = true; }

void GuardInternals::forget_batch(Guard& guard) {
  guard.impl_->own.forget();
  guard.impl_->drop_reason.reset();
  guard.impl_->forget_tally();
  guard.impl_->sequence.forget_retry();
}

}  // namespace spikeguard
