#include "recovery/restore_points.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include <fmt/format.h>

#include "guard/guard_internals.hpp"
#include "recovery/saved_state.hpp"

namespace spikeguard {
namespace {

constexpr int slot_for_changes = Snapshots::most_points;

detail::RunSettings agreed_settings(const detail::RunSettings& settings, Communicator& communicator,
                                    const Guard& guard) {
  detail::require_same_options(
      communicator,
      dump_json({{"checkpoints",
                  {{"every", settings.checkpoint_every}, {"keep", settings.keep_checkpoints}}},
                 {"snapshot_every", settings.snapshot_every},
                 {"store", settings.store == nullptr  ? "folder"
                           : settings.store_keeps_all ? "distributed"
                                                      : "your own"}}));
  const auto require = [](const char* name, std::int64_t value, int least) {
    if (value >= least) return;
    throw InputError(fmt::format("{} is {}, but must be at least {}", name, value, least));
  };
  require("checkpoints.every", settings.checkpoint_every, 0);
  require("checkpoints.keep", settings.keep_checkpoints, 1);
  require("snapshot_every", settings.snapshot_every, 0);
  detail::on_rank_zero(communicator, [&] {
    // Any store needs it, since a checkpoint means little without the record of its run.
    const bool saves = settings.checkpoint_every > 0 || settings.store != nullptr;
    if (!saves || !guard.options().directory.empty()) return std::string();
    throw InputError("checkpoints need the option directory");
  });
  return settings;
}

}  // namespace

RestorePoints::RestorePoints(Guard& guard, Communicator& communicator, detail::TrainingState& state,
                             StateScan& scan, const detail::RunSettings& settings, Files& files)
    : guard_(guard),
      communicator_(communicator),
      state_(state),
      scan_(scan),
      // A checkpoint that only a stop left behind must not make the resumed run decide otherwise.
      counts_checkpoints_(settings.checkpoint_every > 0 ||
                          detail::asks_for_rollback(guard.options())),
      given_(state),
      checkpoints_(guard, communicator, state, agreed_settings(settings, communicator, guard),
                   files),
      snapshots_(guard, communicator, state, scan, settings, [] { return available_memory(); }) {}

void RestorePoints::publish() {
  if (!are_on()) return;
  std::vector<std::int64_t> points = snapshots_.batches();
  if (counts_checkpoints_) {
    points.insert(points.end(), checkpoints_.batches().begin(), checkpoints_.batches().end());
  }
  guard_.set_restore_points(std::move(points));
}

std::optional<std::int64_t> RestorePoints::nearest(std::int64_t batch, bool in_memory) const {
  std::vector<std::int64_t> points = snapshots_.batches();
  if (!in_memory) {
    points.insert(points.end(), checkpoints_.batches().begin(), checkpoints_.batches().end());
  }
  if (points.empty()) return std::nullopt;
  std::ranges::sort(points);
  const auto after = std::ranges::upper_bound(points, batch);
  return after == points.begin() ? *after : *(after - 1);
}

// Taking them

void RestorePoints::refuse(std::string_view what, const std::string& fault) {
  detail::report(communicator_, guard_.options(),
                 fmt::format("no {} at step {}: {}", what, guard_.position().step, fault));
  GuardInternals::doubt_weights(guard_);
}

std::optional<std::string> RestorePoints::take_snapshot() {
  guard_.meet();
  auto fault = snapshots_.take();
  if (fault) refuse("restore point", *fault);
  publish();
  return fault;
}

std::optional<std::string> RestorePoints::save_checkpoint(const Place& place) {
  guard_.meet();
  if (auto fault = scan_.fault_of_job(communicator_)) {
    checkpoints_.pass_turn();
    refuse("checkpoint", *fault);
    return fault;
  }
  detail::on_rank_zero(communicator_, [&] {
    GuardInternals::record(guard_).secure();
    return std::string();
  });
  Json state = parse_state(place.guard_state);
  state["given"] = given_.save();
  state["not_finite_on_purpose"] = scan_.exemptions();
  checkpoints_.save(place.position, dump_json(state));
  publish();
  return std::nullopt;
}

void RestorePoints::wait() {
  checkpoints_.wait();
  publish();
}

void RestorePoints::wait_or_tell() {
  checkpoints_.wait_or_tell();
  publish();
}

// Going back

void RestorePoints::follow_up(const std::string& guard_state) {
  const Json state = parse_state(guard_state);
  for (const Json& name : state.value("not_finite_on_purpose", Json::array())) scan_.exempt(name);
  for (const std::string& line :
       given_.prevail(state.contains("given") ? &state["given"] : nullptr)) {
    detail::report(communicator_, guard_.options(), line);
  }
}

bool RestorePoints::start(bool resumes) {
  given_.note_present();
  if (!resumes) return false;
  loaded_checkpoint_ = checkpoints_.load({0, std::numeric_limits<std::int64_t>::max()});
  if (!loaded_checkpoint_) return false;
  // The run may have died between a save and its pruning.
  checkpoints_.prune();
  publish();
  detail::report(communicator_, guard_.options(),
                 fmt::format("resuming at step {}, batch {}", guard_.position().step,
                             guard_.position().batch));
  follow_up(*loaded_checkpoint_);
  return true;
}

void RestorePoints::roll_back(const Rollback& rollback, bool in_place) {
  guard_.meet();
  kept_.reset();
  std::int64_t in_memory = -1;
  for (const std::int64_t batch : snapshots_.batches()) {
    if (batch <= rollback.to_batch) in_memory = batch;
  }
  loaded_checkpoint_.reset();
  if (in_memory < rollback.to_batch) {
    loaded_checkpoint_ = checkpoints_.load({in_memory + 1, rollback.to_batch}, in_memory >= 0);
  }
  if (loaded_checkpoint_) {
    follow_up(*loaded_checkpoint_);
  } else if (in_memory >= 0) {
    checkpoints_.wait_or_tell();
    const std::string& guard_state = snapshots_.load(in_memory, in_place);
    detail::on_every_rank(communicator_, [&] { guard_.load(guard_state); });
    checkpoints_.forget_after(in_memory);
  } else {
    throw Error(fmt::format("the checkpoint at batch {} is gone, and there is no older one",
                            rollback.to_batch));
  }
  snapshots_.forget_after(guard_.position().batch);
  publish();
}

std::vector<std::string> RestorePoints::trained_fingerprints() {
  const auto source = state_.begin_save(detail::Scope::trained);
  guard_.meet();
  std::vector<std::string> lines;
  detail::on_every_rank(communicator_, [&] { lines = fingerprints(*source); });
  return lines;
}

// The parameters and optimizer state get no copy of their own, since the restore point has them.
void RestorePoints::keep_changes() {
  guard_.meet();
  kept_ = trained_fingerprints();
  state_.prepare_snapshot(detail::Scope::rest);
  guard_.meet();
  detail::on_every_rank(communicator_, [&] { state_.take_snapshot(slot_for_changes); });
}

void RestorePoints::undo_changes() {
  guard_.meet();
  std::array changed{!kept_ || *kept_ != trained_fingerprints() ? 1.0 : 0.0};
  communicator_.sum(changed);
  if (changed[0] > 0 && loaded_checkpoint_) {
    checkpoints_.load_again();
    follow_up(*loaded_checkpoint_);
  } else if (changed[0] > 0) {
    snapshots_.load(snapshots_.batches().back());
  }
  if (!std::exchange(kept_, std::nullopt)) return;
  state_.load_snapshot(slot_for_changes, false);
  state_.free_snapshot(slot_for_changes);
}

void RestorePoints::start_again() {
  kept_.reset();
  snapshots_.start_again();
  publish();
}

}  // namespace spikeguard
