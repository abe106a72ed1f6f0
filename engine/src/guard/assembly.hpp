#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "guard/ballot.hpp"
#include "guard/testimony.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {

struct Hearing {
  std::vector<Testimony> testimonies;
  /// `none`, `requested` or `uneven_data`, and the ranks that it came from.
  Stop stop = Stop::none;
  std::vector<int> stopping_ranks;
};

/// How the ranks meet. Every collective call of the guard goes `open`, `vote`, and `hear` if need
/// be, so ranks that are in different calls still make the same collectives and learn of it.
class Assembly {
 public:
  Assembly(Communicator& communicator, std::size_t signals)
      : communicator_(communicator), ballot_(signals) {}

  /// An empty ballot, signed. Throws RankFailure if a rank is already gone.
  Ballot& open(Call call, std::int64_t batch);
  /// The all-reduce. Returns whether all ranks are in the same call at the same batch.
  bool vote();
  bool has_news() const { return !in_step_ || ballot_.any_hand(); }
  /// Gathers the details. Throws RankFailure if a rank failed, left, or is out of step.
  Hearing hear(std::optional<Testimony> mine = {});
  /// All three, for a call with nothing to vote on.
  Hearing meet(Call call, std::int64_t batch, std::optional<Testimony> mine = {});

  void request_stop() noexcept { stop_requested_ = true; }

 private:
  void throw_if_failed(const std::vector<Testimony>& testimonies);

  Communicator& communicator_;
  Ballot ballot_;
  Call call_ = Call::check;
  std::int64_t batch_ = 0;
  bool in_step_ = true;
  bool wants_stop_ = false;
  // A rank has left, or the communicator failed: another collective would never end.
  bool dissolved_ = false;
  std::atomic<bool> stop_requested_ = false;
};

}  // namespace spikeguard
