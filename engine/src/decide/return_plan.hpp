#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "decide/progress.hpp"
#include "spikeguard/detail/record.hpp"

// What to do about a damaged state: where to go back to, under which cap, and when to lift that.
// The attempts follow from the record alone, so they are counted across restarts.
namespace spikeguard {

struct Damage {
  std::int64_t batch = 0;
  /// The trusted point that is known to be better.
  Progress::Point better;
  /// It came from one step to the next.
  bool is_sudden = false;
  /// The factor by which the weights have grown in the run's first steps, if that is the damage.
  std::optional<double> early_growth = {};
};

struct ReturnPlan {
  std::int64_t to_batch = 0;
  std::optional<double> cap;
  int attempt = 1;
};

ReturnPlan plan_return(const Damage& damage, const Progress& progress, const Exclusions& record);

/// How many batches a return has taken back.
std::int64_t batches_taken_back(const RecoveryLine& line);
/// The batch at which the run has again made as many steps as when it had to go back.
std::int64_t same_place_again(const RecoveryLine& line);

/// A lower rate also slows a training that goes the wrong way, until no level shows it. So from a
/// second return until a lift, an inquiry must show a gain.
struct Probation {
  /// No point is trusted without one: the run is on its way to the trouble, or to a lift.
  bool holds_the_anchor = false;
  bool calls_for_inquiry = false;
};
std::optional<Probation> probation_at(std::int64_t batch, const Progress& progress,
                                      const Exclusions& record);

/// Whether a run that is well at this batch has earned a higher cap.
bool has_earned_a_lift(std::int64_t batch, const Progress& progress, const Exclusions& record);
/// The cap after that; none once it would be above the schedule.
std::optional<double> lifted(double cap, const Progress& progress);

/// The cap that held until the last return.
std::optional<double> cap_before_last_return(const Exclusions& record);
/// Whether batches in a row have been hard data, as where classes or tasks come in turn.
bool has_moving_data(const Exclusions& record);

/// The returns since the run last gave up, in their order.
std::vector<const RecoveryLine*> returns_so_far(const Exclusions& record);
/// Without the dropped samples. `experiments` are the passes that those took, which the record does
/// not hold.
RecoverySummary sum_up_recovery(const Exclusions& record, const RecoveryOptions& options,
                                std::int64_t batch, double experiments);

}  // namespace spikeguard
