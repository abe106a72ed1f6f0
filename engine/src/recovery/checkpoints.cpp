#include "recovery/checkpoints.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "guard/guard_internals.hpp"
#include "recovery/spacing.hpp"

namespace spikeguard {

Checkpoints::Checkpoints(Guard& guard, Communicator& communicator, detail::TrainingState& state,
                         const detail::RunSettings& settings, Files& files)
    : guard_(guard),
      communicator_(communicator),
      every_(settings.checkpoint_every),
      keep_(settings.keep_checkpoints),
      folder_(guard, communicator, state, files) {
  if (settings.store != nullptr) {
    given_.emplace(guard, communicator, state, *settings.store, settings.store_keeps_all);
  }
}

bool Checkpoints::due() const {
  const std::int64_t step = guard_.position().step;
  return every_ > 0 && (step % every_ == 0 || is_owed_) && step != saved_step_;
}

void Checkpoints::tell(std::string_view text) const {
  detail::report(communicator_, guard_.options(), text);
}

// Saving

void Checkpoints::save(const Position& position, const std::string& guard_state) {
  // The steps since a save that has failed are worth another try, but not a blind one.
  const bool may_go_on_meanwhile = wait_or_tell();
  saved_step_ = position.step;
  is_owed_ = false;
  const bool is_complete = store().save(position.batch, guard_state);
  saved_position_ = position;
  points_before_ = points_;
  std::erase(points_, position.batch);
  points_.push_back(position.batch);
  keep_the_worthy();
  if (is_complete || !may_go_on_meanwhile) wait();
}

void Checkpoints::wait() {
  if (!points_before_) return;
  auto before = *std::exchange(points_before_, std::nullopt);
  try {
    store().wait();
  } catch (const Error&) {
    points_ = std::move(before);
    saved_position_.reset();
    throw;
  }
  remove_the_others();
}

bool Checkpoints::wait_or_tell() {
  try {
    wait();
    return true;
  } catch (const RankFailure&) {
    throw;
  } catch (const Error& error) {
    tell(fmt::format("a save in the background has failed: {}", error.what()));
    return false;
  }
}

void Checkpoints::keep_the_worthy() {
  std::vector<std::int64_t> kept =
      worth_keeping(points_, keep_, guard_.options(), GuardInternals::course_of_loss(guard_));
  const Progress* progress = GuardInternals::progress(guard_);
  if (progress != nullptr && keep_ > 1) {
    std::ranges::copy(for_returns(points_, *progress), std::back_inserter(kept));
  }
  std::erase_if(points_, [&](std::int64_t batch) { return std::ranges::count(kept, batch) == 0; });
}

// Those of an abandoned history that lie ahead are left until the run has passed them.
void Checkpoints::remove_the_others() {
  for (const auto& [batch, store] : candidates()) {
    if (batch < points_.back() && !std::ranges::binary_search(points_, batch)) store->remove(batch);
  }
}

void Checkpoints::prune() {
  keep_the_worthy();
  remove_the_others();
}

void Checkpoints::forget_after(std::int64_t batch) {
  std::erase_if(points_, [&](std::int64_t point) { return point > batch; });
  saved_position_.reset();
  saved_step_.reset();
  is_owed_ = points_.empty();
  if (!points_.empty() && points_.back() == batch) saved_step_ = guard_.position().step;
}

// Loading

// Ascending. Of two at one batch, that of the present store comes last.
std::vector<Checkpoints::Candidate> Checkpoints::candidates() {
  std::vector<Candidate> found;
  for (const std::int64_t batch : folder_.batches()) found.push_back({batch, &folder_});
  if (given_) {
    for (const std::int64_t batch : given_->batches()) found.push_back({batch, &*given_});
  }
  std::ranges::stable_sort(found, {}, &Candidate::batch);
  return found;
}

std::optional<std::string> Checkpoints::try_to_load(const Candidate& candidate) {
  std::string state = candidate.store->open(candidate.batch);
  const std::string name = candidate.store->name(candidate.batch);
  const std::string outdated =
      detail::on_rank_zero(communicator_, [&] { return guard_.why_outdated(state).value_or(""); });
  if (!outdated.empty()) {
    tell(fmt::format("passing over {}: {}", name, outdated));
    has_passed_over_ = true;
    return std::nullopt;
  }
  detail::on_every_rank(communicator_, [&] {
    try {
      guard_.load(state);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", name, error.what()));
    }
  });
  candidate.store->load();
  return state;
}

std::optional<std::string> Checkpoints::load(BatchRange range, bool has_fallback) {
  guard_.meet();
  wait_or_tell();
  has_passed_over_ = false;
  std::vector<Candidate> left = candidates();
  const auto foreign = given_ ? std::vector<std::int64_t>() : folder_.distributed_batches();
  if (!foreign.empty() && points_.empty() && (left.empty() || left.back().batch < foreign.back())) {
    throw InputError(fmt::format(
        "the newest checkpoint in {} is the distributed store's, at batch {}; go on with "
        "store=\"distributed\", or move the folders that end in {} away",
        printable(guard_.options().directory.string()), foreign.back(), distributed_suffix));
  }
  std::erase_if(left, [&](const Candidate& each) { return each.batch > range.last; });
  std::string damage;
  for (; !left.empty() && left.back().batch >= range.first; left.pop_back()) {
    try {
      auto state = try_to_load(left.back());
      if (!state) continue;
      loaded_ = left.back();
      saved_position_ = guard_.position();
      saved_step_ = guard_.position().step;
      points_.clear();
      for (const Candidate& each : left) {
        if (points_.empty() || points_.back() != each.batch) points_.push_back(each.batch);
      }
      return state;
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
      tell(fmt::format("passing over a checkpoint: {}", damage));
    }
  }
  if (has_fallback) return std::nullopt;
  if (!damage.empty()) {
    throw InputError(fmt::format(
        "no checkpoint can be used ({}); move the damaged files away to start from the beginning",
        damage));
  }
  if (has_passed_over_) tell("no checkpoint fits the exclusions on record");
  return std::nullopt;
}

void Checkpoints::load_again() {
  loaded_.store->open(loaded_.batch);
  loaded_.store->load();
}

}  // namespace spikeguard
