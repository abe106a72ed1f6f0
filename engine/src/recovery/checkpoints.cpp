#include "recovery/checkpoints.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "guard/guard_internals.hpp"
#include "recovery/saved_state.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

using Sections = std::map<std::string, std::string>;

// Batches that a level shift can take to show, on top of the rollback's lookback.
constexpr std::int64_t detection_delay = 16;

// The newest `keep`, the newest that is old enough for a rollback, the next in line for that, and
// the newest that is known to be good.
std::vector<std::int64_t> worth_keeping(const std::vector<std::int64_t>& points, int keep,
                                        std::int64_t reach, const Course& loss) {
  const auto too_young = std::ranges::upper_bound(points, points.back() - reach);
  // With none from the good stretch, the oldest has met the least damage.
  const auto unproven = std::max(std::ranges::upper_bound(points, loss.good_batch()),
                                 points.begin() + (loss.is_well() ? 0 : 1));
  std::vector<std::int64_t> kept;
  for (auto point = points.begin(); point != points.end(); ++point) {
    const bool anchors = keep > 1 && (point == too_young || point + 1 == too_young);
    const bool is_good = (keep > 1 || !loss.is_well()) && point + 1 == unproven;
    if (points.end() - point <= keep || anchors || is_good) kept.push_back(*point);
  }
  return kept;
}

std::string& section(Sections& sections, const std::string& name) {
  const auto found = sections.find(name);
  if (found == sections.end()) throw InputError(fmt::format("a checkpoint lacks its {}", name));
  return found->second;
}

}  // namespace

Checkpoints::Checkpoints(Guard& guard, Communicator& communicator, std::int64_t every, int keep,
                         Files& files)
    : guard_(guard), communicator_(communicator), every_(every), keep_(keep) {
  detail::require_same_options(communicator,
                               dump_json({{"checkpoints", {{"every", every}, {"keep", keep}}}}));
  if (every < 0) {
    throw InputError(fmt::format("checkpoints.every is {}, but must be at least 0", every));
  }
  if (keep < 1) {
    throw InputError(fmt::format("checkpoints.keep is {}, but must be at least 1", keep));
  }
  detail::on_rank_zero(communicator, [&] {
    const auto& directory = guard.options().directory;
    if (directory.empty() && every > 0) throw InputError("checkpoints need the option directory");
    if (!directory.empty()) folder_.emplace(directory / "checkpoints", files);
    return std::string();
  });
}

bool Checkpoints::due() const {
  const std::int64_t step = guard_.position().step;
  return every_ > 0 && step % every_ == 0 && step != saved_step_;
}

void Checkpoints::set_points(std::vector<std::int64_t> points) {
  points_ = std::move(points);
  // A checkpoint that only a stop left behind must not make the resumed run decide otherwise.
  if (every_ > 0 || detail::asks_for_rollback(guard_.options())) guard_.set_restore_points(points_);
}

bool Checkpoints::save(std::string_view shared, std::string_view own,
                       const std::optional<std::string>& fault) {
  guard_.meet();
  const Position& position = guard_.position();
  saved_step_ = position.step;
  if (fault) {
    detail::report(communicator_, guard_.options(),
                   fmt::format("no checkpoint at step {}: {}", position.step, *fault));
    GuardInternals::doubt_weights(guard_);
    return false;
  }

  const std::vector<std::string> states = communicator_.gather(guard_.save());
  const std::vector<std::string> owns = communicator_.gather(own);
  detail::on_rank_zero(communicator_, [&] {
    if (!folder_) throw InputError("checkpoints need the option directory");
    std::map<std::string, std::string_view> sections{{"shared", shared}};
    for (std::size_t rank = 0; rank < states.size(); ++rank) {
      sections[fmt::format("guard/{}", rank)] = states[rank];
      sections[fmt::format("own/{}", rank)] = owns[rank];
    }
    folder_->write(position.batch, sections);
    return std::string();
  });
  std::erase(points_, position.batch);
  points_.push_back(position.batch);
  prune();
  return true;
}

// Files of an abandoned history that lie ahead are left until the run has passed them.
void Checkpoints::prune() {
  set_points(worth_keeping(points_, keep_, guard_.options().rollback.lookback + detection_delay,
                           GuardInternals::course_of_loss(guard_)));
  detail::on_rank_zero(communicator_, [&] {
    for (const std::int64_t batch : folder_->batches()) {
      if (batch < points_.back() && !std::ranges::binary_search(points_, batch)) {
        folder_->remove(batch);
      }
    }
    return std::string();
  });
}

std::optional<detail::SavedState> Checkpoints::load_before(std::int64_t batch) {
  guard_.meet();
  Sections sections;
  std::vector<std::string> states;
  std::vector<std::string> owns;
  const std::string found = detail::on_rank_zero(communicator_, [&]() -> std::string {
    std::vector<std::int64_t> points = folder_ ? folder_->batches() : std::vector<std::int64_t>();
    std::erase_if(points, [&](std::int64_t point) { return point > batch; });
    const bool any = !points.empty();
    std::string damage;
    for (; !points.empty(); points.pop_back()) {
      const std::string path = printable(folder_->path(points.back()).string());
      try {
        sections = folder_->read(points.back());
      } catch (const DamagedCheckpoint& error) {
        damage = error.what();
        detail::report(communicator_, guard_.options(),
                       fmt::format("passing over a checkpoint: {}", damage));
        continue;
      }
      const std::string state = section(sections, "guard/0");
      if (const auto why = guard_.why_outdated(state)) {
        detail::report(communicator_, guard_.options(),
                       fmt::format("passing over {}: {}", path, *why));
        continue;
      }
      const Json json = parse_state(state);
      const int saved_ranks = std::max(1, Fields(json).small_integer("rank_count"));
      for (int rank = 0; rank < communicator_.size(); ++rank) {
        states.push_back(section(sections, fmt::format("guard/{}", rank % saved_ranks)));
        owns.push_back(section(sections, fmt::format("own/{}", rank % saved_ranks)));
      }
      section(sections, "shared");
      return dump_json({{"path", path}, {"rank_count", saved_ranks}, {"points", points}});
    }
    if (!damage.empty()) {
      throw InputError(fmt::format(
          "no checkpoint can be used ({}); move the damaged files away to start from the beginning",
          damage));
    }
    if (any) {
      detail::report(communicator_, guard_.options(),
                     "no checkpoint fits the exclusions on record");
    }
    return {};
  });
  if (found.empty()) return std::nullopt;

  const Json json = parse_json(found, "a checkpoint's summary");
  const std::string state = communicator_.scatter(states);
  detail::SavedState restored{.shared = communicator_.broadcast(std::move(sections["shared"])),
                              .own = communicator_.scatter(owns),
                              .rank_count = json["rank_count"].get<int>()};
  detail::on_every_rank(communicator_, [&] {
    try {
      guard_.load(state);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}: {}", json["path"].get<std::string>(), error.what()));
    }
  });
  saved_step_ = guard_.position().step;
  set_points(json["points"].get<std::vector<std::int64_t>>());
  return restored;
}

std::optional<detail::SavedState> Checkpoints::resume() {
  auto restored = load_before(std::numeric_limits<std::int64_t>::max());
  if (!restored) return std::nullopt;
  // The run may have died between a save and its pruning.
  prune();
  detail::report(communicator_, guard_.options(),
                 fmt::format("resuming at step {}, batch {}", guard_.position().step,
                             guard_.position().batch));
  return restored;
}

detail::SavedState Checkpoints::roll_back(const Rollback& rollback) {
  auto restored = load_before(rollback.to_batch);
  if (!restored) {
    throw Error(fmt::format("the checkpoint at batch {} is gone, and there is no older one",
                            rollback.to_batch));
  }
  return std::move(*restored);
}

std::filesystem::path write_evidence(const std::filesystem::path& directory, std::int64_t batch,
                                     std::string_view bytes, int keep) {
  CheckpointFolder folder(directory / "evidence");
  folder.write(batch, {{"evidence", bytes}});
  std::vector<std::int64_t> others = folder.batches();
  std::erase(others, batch);
  for (std::int64_t i = 0; i <= std::ssize(others) - keep; ++i) folder.remove(others[i]);
  return folder.path(batch);
}

std::string detail::read_evidence(const std::filesystem::path& directory, std::int64_t batch) {
  const CheckpointFolder folder(directory / "evidence");
  const std::vector<std::int64_t> batches = folder.batches();
  if (!std::ranges::binary_search(batches, batch)) {
    throw InputError(fmt::format("{} has no evidence of batch {}{}{}",
                                 printable(directory.string()), batch,
                                 batches.empty() ? "" : ", only of ", fmt::join(batches, ", ")));
  }
  return std::move(folder.read(batch)["evidence"]);
}

}  // namespace spikeguard
