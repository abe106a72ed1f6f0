#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "guard/state_scan.hpp"
#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {

/// Restore points in each rank's own memory. The adapter holds the tensors, in numbered slots. This
/// decides how many there are, and which one is overwritten.
class Snapshots {
 public:
  /// Slots from this one on are free for other uses.
  static constexpr int most_points = 4;
  /// `available` gives the bytes that this host could still provide.
  Snapshots(Guard& guard, Communicator& communicator, detail::TrainingState& state,
            const StateScan& scan, const detail::RunSettings& settings,
            std::function<std::uint64_t()> available);

  bool are_on() const { return every_ > 0 || follows_progress_; }
  bool due() const;
  /// Collective. If some rank's state is not finite, it returns words for that and keeps no point.
  std::optional<std::string> take();
  /// Ascending.
  std::vector<std::int64_t> batches() const;
  /// The batch of the last one, which was taken at the present step; else empty.
  std::optional<std::int64_t> fresh_batch() const;
  std::optional<int> slot_at(std::int64_t batch) const;
  /// Collective. Returns the guard's state, which the caller loads.
  const std::string& load(std::int64_t batch, bool in_place = false);
  /// The run has gone back to `batch`, so later points are of a history that it has left.
  void forget_after(std::int64_t batch);
  /// The run goes on from a state that came from elsewhere.
  void start_again();

 private:
  struct Point {
    int slot = 0;
    std::int64_t step = 0;
    std::string guard_state;
  };

  bool on_any_rank(bool holds);
  void plan(std::uint64_t bytes);
  void give_up_point();
  void shrink_to(int count);
  int unused_slot() const;

  Guard& guard_;
  Communicator& communicator_;
  detail::TrainingState& state_;
  const StateScan& scan_;
  std::int64_t every_;
  // Under `recover`, which says when to take them, unless the user does, and which to keep.
  bool follows_progress_;
  std::optional<std::uint64_t> limit_;
  std::function<std::uint64_t()> available_;
  int ranks_on_host_ = 1;

  std::map<std::int64_t, Point> points_;
  // The bytes that each slot with memory holds on this rank.
  std::map<int, std::uint64_t> slots_;
  int capacity_ = most_points;
  std::uint64_t planned_bytes_ = 0;
  // The plan that the user last heard of, for the largest rank.
  std::optional<std::pair<int, std::uint64_t>> told_;
  // Empty until a first point was tried.
  std::optional<std::int64_t> taken_step_;
};

/// What the system, and the control group that a scheduler may have put this process in, can still
/// give without swapping. `root` stands for / in tests.
std::uint64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace spikeguard
