#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "loop/guarded_model.hpp"
#include "spikeguard/monitors.hpp"

namespace spikeguard {

/// The monitors of all ranks together: rank 0's values, and the largest activation of any rank.
class JobMonitors {
 public:
  JobMonitors(const torch::nn::Module& model, const MonitorOptions& options)
      : monitors_(model, options) {}

  /// Runs a forward and backward pass. If the monitors are due, it measures that pass and hands
  /// the guard those values that its options name as signals.
  void watch(GuardedModel& model, const std::function<void()>& pass);
  /// Collective. Adds the last measurement to the batch's row, if there is one, and gives its
  /// warning.
  void finish(GuardedModel& model, std::int64_t batch);
  void forget() { report_.reset(); }

  const std::optional<ActivationPeak>& largest() const { return largest_; }
  std::string save() const;
  void load(std::string_view state);

 private:
  void keep_if_largest(const std::optional<ActivationPeak>& peak);

  Monitors monitors_;
  std::optional<MonitorReport> report_;
  std::optional<ActivationPeak> largest_;
};

}  // namespace spikeguard
