#include "recovery/snapshots.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <fstream>
#include <new>

#include <fmt/format.h>

#include "agree/exchange.hpp"
#include "guard/guard_internals.hpp"
#include "recovery/spacing.hpp"

namespace spikeguard {
namespace {

// Without a limit of the user's, the rest is left to what training has not allocated yet.
constexpr double usual_share_of_memory = 0.5;
constexpr double largest_share_of_memory = 0.9;

std::string in_binary_units(std::uint64_t bytes) {
  auto amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
  for (; amount >= 1000 && unit + 1 < units.size(); ++unit) amount /= 1024;
  return fmt::format("{:.3g} {}", amount, units[unit]);
}

// The number after `key` in a file of the kernel, or its first word if there is no key.
std::optional<std::uint64_t> kernel_number(const std::filesystem::path& file,
                                           std::string_view key = {}) {
  std::ifstream words(file);
  for (std::string word; !key.empty() && words >> word && word != key;) {
  }
  std::uint64_t number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

std::uint64_t available_memory(const std::filesystem::path& root) {
  const auto kibibytes = kernel_number(root / "proc/meminfo", "MemAvailable:");
  std::uint64_t available = kibibytes ? *kibibytes * 1024 : std::uint64_t{1} << 60;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_unified = line.starts_with("0::");
    if (!is_unified && line.find(":memory:") == std::string::npos) continue;
    const auto mount = root / (is_unified ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    // A limit may stand on any group above this one.
    for (std::filesystem::path group = line.substr(line.find('/') + 1);;
         group = group.parent_path()) {
      const auto folder = mount / group;
      const auto limit =
          kernel_number(folder / (is_unified ? "memory.max" : "memory.limit_in_bytes"));
      const auto used = kernel_number(folder / "memory.stat", is_unified ? "anon" : "total_rss");
      if (limit && used) available = std::min(available, *limit - std::min(*limit, *used));
      if (!group.has_relative_path()) break;
    }
  }
  return available;
}

Snapshots::Snapshots(Guard& guard, Communicator& communicator, detail::TrainingState& state,
                     const StateScan& scan, const detail::RunSettings& settings,
                     std::function<std::uint64_t()> available)
    : guard_(guard),
      communicator_(communicator),
      state_(state),
      scan_(scan),
      every_(settings.snapshot_every),
      follows_progress_(guard.options().recover && detail::may_intervene(guard.options())),
      limit_(settings.snapshot_memory),
      available_(std::move(available)) {
  if (!are_on()) return;
  const std::string host = this_host();
  ranks_on_host_ = static_cast<int>(std::ranges::count(communicator.all_gather(host), host));
}

bool Snapshots::due() const {
  const std::int64_t step = guard_.position().step;
  if (!are_on() || capacity_ == 0) return false;
  const bool is_time = every_ > 0 ? step % every_ == 0 : Progress::is_time_to_look(step);
  return !taken_step_ || (is_time && step != taken_step_);
}

std::optional<std::int64_t> Snapshots::fresh_batch() const {
  if (points_.empty() || points_.rbegin()->second.step != guard_.position().step) return {};
  return points_.rbegin()->first;
}

std::optional<int> Snapshots::slot_at(std::int64_t batch) const {
  const auto found = points_.find(batch);
  return found == points_.end() ? std::nullopt : std::optional(found->second.slot);
}

std::vector<std::int64_t> Snapshots::batches() const {
  std::vector<std::int64_t> found;
  found.reserve(points_.size());
  for (const auto& [batch, point] : points_) found.push_back(batch);
  return found;
}

bool Snapshots::on_any_rank(bool holds) {
  std::array count{holds ? 1.0 : 0.0};
  communicator_.sum(count);
  return count[0] > 0;
}

// Linux grants memory that it does not have, and kills the process when it is touched. So what is
// available is asked before each new slot, and whenever the state has grown.
void Snapshots::plan(std::uint64_t bytes) {
  planned_bytes_ = std::max(planned_bytes_, bytes);
  double room = static_cast<double>(available_()) / ranks_on_host_ *
                (limit_ ? largest_share_of_memory : usual_share_of_memory);
  for (const auto& [slot, held] : slots_) room += static_cast<double>(held);
  if (limit_) room = std::min(room, static_cast<double>(*limit_));
  const double fitting = room / static_cast<double>(std::max<std::uint64_t>(bytes, 1));

  int count = capacity_;
  std::uint64_t largest = 0;
  const Json own{static_cast<int>(std::min<double>(fitting, most_points)), bytes};
  for (const std::string& text : communicator_.all_gather(dump_json(own))) {
    const Json theirs = parse_json(text, "a rank's room");
    count = std::min<int>(count, theirs[0]);
    largest = std::max<std::uint64_t>(largest, theirs[1]);
  }
  shrink_to(count);
  if (told_ && told_->first == count && largest <= told_->second + (told_->second / 4)) return;
  // The optimizer has no state before its first step, and the next point comes right after that.
  if (every_ == 0 && count == most_points && guard_.position().step == 0) return;
  told_ = {count, largest};
  const std::string why_fewer =
      count == most_points ? ""
      : limit_ && largest * (count + 1) > *limit_
          ? fmt::format("; snapshot_memory allows {}", in_binary_units(*limit_))
          : "; memory is short";
  detail::report(
      communicator_, guard_.options(),
      count == 0
          ? fmt::format("no restore points in memory, since one takes {} on a rank{}",
                        in_binary_units(largest), why_fewer)
          : fmt::format("restore points in memory: up to {} of {} each, {} on a rank{}", count,
                        in_binary_units(largest), in_binary_units(largest * count), why_fewer));
}

// As if there were a point at the present batch already.
void Snapshots::give_up_point() {
  std::vector<std::int64_t> points = batches();
  if (follows_progress_) {
    points_.erase(least_trusted(points, *GuardInternals::progress(guard_)));
    return;
  }
  points.push_back(guard_.position().batch);
  points_.erase(points[least_needed(points, every_, guard_.options(),
                                    GuardInternals::course_of_loss(guard_))]);
}

// Of those that have memory, if there is one.
int Snapshots::unused_slot() const {
  const auto is_used = [&](int slot) {
    return std::ranges::any_of(points_, [&](const auto& each) { return each.second.slot == slot; });
  };
  for (const auto& [slot, held] : slots_) {
    if (!is_used(slot)) return slot;
  }
  int slot = 0;
  while (slots_.contains(slot)) ++slot;
  return slot;
}

void Snapshots::shrink_to(int count) {
  capacity_ = count;
  while (std::ssize(points_) > count) give_up_point();
  while (std::ssize(slots_) > count) {
    const int slot = unused_slot();
    state_.free_snapshot(slot);
    slots_.erase(slot);
  }
}

std::optional<std::string> Snapshots::take() {
  const Position position = guard_.position();
  taken_step_ = position.step;
  const std::uint64_t bytes = state_.prepare_snapshot(detail::Scope::all);
  guard_.meet();
  if (on_any_rank(bytes > planned_bytes_ || std::ssize(slots_) < capacity_)) plan(bytes);
  if (capacity_ == 0) return std::nullopt;
  // The only point must not give way to a state that is then found to be spoilt.
  if (auto fault = capacity_ == 1 ? scan_.fault_of_job(communicator_) : std::nullopt) return fault;

  points_.erase(position.batch);
  if (std::ssize(points_) == capacity_) give_up_point();
  const int slot = unused_slot();
  slots_[slot] = bytes;
  bool is_short = false;
  std::optional<std::string> own_fault;
  std::exception_ptr error;
  try {
    const bool is_finite = state_.take_snapshot(slot);
    own_fault = scan_.first_fault(is_finite ? detail::Scanned::buffers : detail::Scanned::live);
  } catch (const std::bad_alloc&) {
    is_short = true;
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  if (!on_any_rank(is_short || own_fault || error)) {
    points_[position.batch] = {slot, position.step, guard_.save()};
    return std::nullopt;
  }
  detail::on_every_rank(communicator_, [&] {
    if (error) std::rethrow_exception(error);
  });
  if (on_any_rank(is_short)) {
    shrink_to(static_cast<int>(points_.size()));
    detail::report(
        communicator_, guard_.options(),
        fmt::format("restore points in memory: up to {}; memory has run out", capacity_));
  }
  return fault_of_any_rank(communicator_, own_fault);
}

const std::string& Snapshots::load(std::int64_t batch, bool in_place) {
  const Point& point = points_.at(batch);
  state_.load_snapshot(point.slot, in_place);
  return point.guard_state;
}

void Snapshots::forget_after(std::int64_t batch) {
  points_.erase(points_.upper_bound(batch), points_.end());
  taken_step_.reset();
  if (points_.contains(batch)) taken_step_ = guard_.position().step;
}

void Snapshots::start_again() { forget_after(-1); }

}  // namespace spikeguard
