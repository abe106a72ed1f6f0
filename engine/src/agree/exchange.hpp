#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "agree/sums_and_reports.hpp"
#include "spikeguard/communicator.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {

std::string this_host();

struct Gathered {
  /// Of the ranks that had something to report, in rank order.
  std::vector<RankReport> reports;
  /// `none`, `requested` or `uneven_data`, and the ranks that it came from.
  Stop stop = Stop::none;
  std::vector<int> stopping_ranks;
};

/// How the ranks meet. Every collective call of the guard goes `begin`, `all_reduce`, and `gather`
/// if need be, so ranks that are in different calls still make the same collectives and learn of
/// it.
class Exchange {
 public:
  Exchange(Communicator& communicator, std::size_t signals)
      : communicator_(communicator), sums_(signals) {}

  /// Sums that hold only this rank's place. Throws RankFailure if a rank is already gone.
  StepSums& begin(Call call, std::int64_t batch);
  /// Returns whether all ranks are in the same call at the same batch.
  bool all_reduce();
  const StepSums& sums() const { return sums_; }
  bool needs_reports() const { return !in_step_ || sums_.reports_wanted(); }
  /// Throws RankFailure if a rank failed, left, or is out of step.
  Gathered gather(std::optional<RankReport> mine = {});
  /// All three, for a call with no values to add up.
  Gathered meet(Call call, std::int64_t batch, std::optional<RankReport> mine = {});

  void request_stop() noexcept { stop_requested_ = true; }

 private:
  void throw_if_failed(const std::vector<RankReport>& reports);

  Communicator& communicator_;
  StepSums sums_;
  Call call_ = Call::check;
  std::int64_t batch_ = 0;
  bool in_step_ = true;
  bool wants_stop_ = false;
  // A rank has left, or the communicator failed: another collective would never end.
  bool broken_ = false;
  std::atomic<bool> stop_requested_ = false;
};

}  // namespace spikeguard
