#include "recovery/spacing.hpp"

#include <algorithm>
#include <limits>

namespace spikeguard {
namespace {

// Batches that a level shift can take to show, on top of the rollback's lookback.
constexpr std::int64_t detection_delay = 16;
// The same for a drift, which is measured from a low of up to 512 values ago and dated half as
// far back again.
constexpr std::int64_t drift_delay = 1024;
constexpr std::size_t checkpoints_for_drift = 3;

bool rolls_drift_back(const GuardOptions& options) {
  const auto does = [](const SignalOptions& signal) { return signal.on_drift == Action::rollback; };
  return does(options.loss) || does(options.grad_norm) ||
         std::ranges::any_of(options.signals, [&](const auto& each) { return does(each.second); });
}

// One past the newest point of the good stretch. With none there, the oldest has met least damage.
std::size_t end_of_good_points(std::span<const std::int64_t> points, const Course& loss) {
  const auto proven = std::ranges::upper_bound(points, loss.good_batch()) - points.begin();
  return std::max<std::size_t>(proven, loss.is_well() ? 0 : 1);
}

// The oldest goes once the next is `horizon` old. Until then, the one whose loss leaves the
// smallest gap for its age.
std::size_t thin_out(std::span<const std::int64_t> points, std::int64_t now, std::int64_t every,
                     std::int64_t horizon, std::size_t spared) {
  if (now - points[1] >= horizon && spared != 0) return 0;
  std::size_t chosen = 0;
  double least = std::numeric_limits<double>::infinity();
  // The second has to grow old enough to take the oldest one's place.
  const bool second_stays = points.size() > 3 && points[2] - points[0] > horizon;
  for (std::size_t i = second_stays ? 2 : 1; i + 1 < points.size(); ++i) {
    const double gap = static_cast<double>(points[i + 1] - points[i - 1]) /
                       static_cast<double>(now - points[i + 1] + every);
    if (i == spared || gap >= least) continue;
    least = gap;
    chosen = i;
  }
  return chosen;
}

}  // namespace

std::vector<std::int64_t> worth_keeping(const std::vector<std::int64_t>& points, int keep,
                                        const GuardOptions& options, const Course& loss) {
  const std::int64_t now = points.back();
  const std::int64_t reach = options.rollback.lookback + detection_delay;
  const auto too_young = std::ranges::upper_bound(points, now - reach);
  const auto unproven = points.begin() + static_cast<long>(end_of_good_points(points, loss));
  std::vector<std::int64_t> kept;
  std::vector<std::int64_t> others;
  for (auto point = points.begin(); point != points.end(); ++point) {
    const bool anchors = keep > 1 && (point == too_young || point + 1 == too_young);
    const bool is_good = (keep > 1 || !loss.is_well()) && point + 1 == unproven;
    (points.end() - point <= keep || anchors || is_good ? kept : others).push_back(*point);
  }
  if (!rolls_drift_back(options)) return kept;
  others.push_back(now);
  while (others.size() > checkpoints_for_drift + 1) {
    const std::size_t dropped = thin_out(others, now, reach, reach + drift_delay, others.size());
    others.erase(others.begin() + static_cast<long>(dropped));
  }
  kept.insert(kept.end(), others.begin(), others.end() - 1);
  std::ranges::sort(kept);
  return kept;
}

std::size_t least_needed(std::span<const std::int64_t> points, std::int64_t every,
                         const GuardOptions& options, const Course& loss) {
  const std::int64_t reach = options.rollback.lookback + detection_delay;
  const std::int64_t horizon = std::max(every << (points.size() - 2),
                                        reach + (rolls_drift_back(options) ? drift_delay : reach));
  // While the run is well, the next point will be a good one too.
  const std::size_t spared = loss.is_well() ? points.size() : end_of_good_points(points, loss) - 1;
  return thin_out(points, points.back(), every, horizon, spared);
}

std::int64_t least_trusted(std::span<const std::int64_t> points, const Progress& progress) {
  const auto& trusted = progress.trusted();
  const auto untrusted = std::ranges::find_if(points, [&](std::int64_t batch) {
    return std::ranges::find(trusted, batch, &Progress::Point::batch) == trusted.end();
  });
  return untrusted == points.end() ? points.front() : *untrusted;
}

std::vector<std::int64_t> for_returns(std::span<const std::int64_t> points,
                                      const Progress& progress) {
  std::vector<std::int64_t> kept;
  if (progress.trusted().empty()) return kept;
  for (const auto& end : {progress.trusted().front(), progress.trusted().back()}) {
    const auto after = std::ranges::upper_bound(points, end.batch);
    if (after != points.begin()) kept.push_back(*(after - 1));
  }
  return kept;
}

}  // namespace spikeguard
