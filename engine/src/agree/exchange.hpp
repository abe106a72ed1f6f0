#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>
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
      : communicator_(communicator), sums_(signals), own_sums_(signals) {}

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

  /// Starts a forecast with what `begin` would say of a check. False if a tally cannot carry that.
  bool foresee(std::int64_t batch, detail::Forecast& forecast);
  /// The next `all_reduce` has been made already, by the device.
  void take_tally(const detail::Tally& tally) { tallied_ = tally.sums; }
  /// Its check will not come. The others have gone past a tally, unless that left a doubt.
  void forget_tally() {
    if (tallied_ && (*tallied_)[detail::doubt_slot] == 0) tallied_.reset();
  }

  /// For the next check alone.
  void claim(detail::Claim claim, bool holds) { own_claims_[index_of(claim)] = holds; }
  /// Whether all ranks made it in the last check. True only once.
  bool take_claim(detail::Claim claim) {
    return std::exchange(common_claims_[index_of(claim)], false);
  }

  void request_stop() noexcept { stop_requested_ = true; }

 private:
  static constexpr std::array claims{detail::Claim::has_next_batch,
                                     detail::Claim::has_same_gradients};
  static std::size_t index_of(detail::Claim claim) { return static_cast<std::size_t>(claim); }
  void start_sums(Call call, std::int64_t batch);
  void add_up();
  void throw_if_failed(const std::vector<RankReport>& reports);

  Communicator& communicator_;
  StepSums sums_;
  StepSums own_sums_;
  std::optional<detail::SlotValues> tallied_;
  std::array<bool, claims.size()> own_claims_{};
  std::array<bool, claims.size()> common_claims_{};
  Call call_ = Call::check;
  std::int64_t batch_ = 0;
  bool in_step_ = true;
  bool wants_stop_ = false;
  // A rank has left, or the communicator failed: another collective would never end.
  bool broken_ = false;
  std::atomic<bool> stop_requested_ = false;
};

}  // namespace spikeguard
