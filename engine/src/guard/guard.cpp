#include "spikeguard/guard.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "guard/guard_impl.hpp"
#include "recovery/saved_state.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {

Guard::Guard(Communicator& communicator, GuardOptions options)
    : Guard(std::make_unique<Impl>(communicator, std::move(options), real_files())) {}

Guard::Guard(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Guard::~Guard() = default;

const GuardOptions& Guard::options() const { return impl_->options; }

const Position& Guard::position() const { return impl_->position; }

bool Guard::is_excluded(std::int64_t batch) const {
  return impl_->record.exclusions().contains(batch);
}

int Guard::rollbacks() const { return impl_->record.exclusions().rollback_count(); }

std::span<const Reading> Guard::readings() const { return impl_->board.readings(); }

void Guard::observe(double loss, double weight) { impl_->board.observe(loss_signal, loss, weight); }

void Guard::observe(std::string_view signal, double value, double weight) {
  const auto number = impl_->board.find(signal);
  if (!number) {
    throw InputError(
        fmt::format("the signal \"{}\" is not named in the option signals", printable(signal)));
  }
  impl_->board.observe(*number, value, weight);
}

Verdict Guard::check(const Attempt& attempt) { return impl_->check(attempt); }

Verdict Guard::pass_over() { return impl_->pass_over(); }

Verdict Guard::end_of_data() { return impl_->end_of_data(); }

void Guard::end_epoch() { impl_->end_epoch(); }

void Guard::request_stop() noexcept { impl_->assembly.request_stop(); }

void Guard::meet() { impl_->assembly.meet(Call::meet, impl_->position.batch); }

void Guard::fail(std::string_view message) {
  impl_->board.forget();
  impl_->first_attempt.clear();
  impl_->assembly.meet(Call::fail, impl_->position.batch,
                       Testimony{.failure = std::string(message)});
  throw RankFailure(std::string(message));
}

void Guard::leave() noexcept {
  try {
    impl_->assembly.meet(Call::leave, impl_->position.batch);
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
                           impl_->options.data_order, impl_->position, impl_->record.exclusions());
  state["skips"] = impl_->policy.save();
  state["signals"] = impl_->board.save();
  return dump_json(state);
}

std::optional<std::string> Guard::why_outdated(std::string_view state) const {
  const Json json = parse_state(state);
  return why_state_is_outdated(Fields(json), impl_->record.exclusions());
}

void Guard::load(std::string_view state) {
  const Communicator& communicator = impl_->communicator;
  int saved_ranks = 0;
  try {
    const Json json = parse_state(state);
    const Fields fields(json);
    require_saved_order(fields, impl_->options.data_order);
    if (auto why = why_state_is_outdated(fields, impl_->record.exclusions())) {
      throw InputError(*why);
    }
    const Position position = saved_position(fields);
    Policy policy(impl_->options);
    policy.load(fields.object("skips"));
    saved_ranks = fields.small_integer("rank_count");
    const bool is_mine =
        saved_ranks == communicator.size() && fields.small_integer("rank") == communicator.rank();
    impl_->board.load(fields.object("signals"), is_mine);
    impl_->policy = std::move(policy);
    impl_->position = position;
    impl_->first_attempt.clear();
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

}  // namespace spikeguard
