#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "spikeguard/detail/tally.hpp"
#include "spikeguard/gradients.hpp"

namespace spikeguard::detail {

/// A run of tensors in a list, which are spread over the ranks alike.
struct GradientGroup {
  std::size_t tensors = 0;
  Placement placement = Placement::local;
  /// How many ranks hold each element of a sharded gradient.
  double copies = 1;
};

/// A number that the host has, or one of the fetched values.
struct Operand {
  double number = 0;
  /// Among the values; negative for `number`.
  std::int64_t place = -1;
};

/// One micro-batch's value of a signal.
struct Term {
  std::size_t signal = 0;
  Operand value;
  Operand weight;
};

/// All that a verdict needs from a device, in one wait: the gradients of every placement, and any
/// values such as losses. A scan is `start`, perhaps `add_up` and `judge`, then `finish`. The
/// memory behind the views must last until then.
class StepScan {
 public:
  StepScan();
  StepScan(const StepScan&) = delete;
  StepScan& operator=(const StepScan&) = delete;
  ~StepScan();

  void set_threads(int threads);

  /// Does not wait. The elements of the `fetched` views are the values, one after another.
  void start(std::span<const TensorView> gradients, std::span<const GradientGroup> groups,
             std::span<const TensorView> fetched);

  /// Writes this rank's part of the all-reduce to `sums`. The values from `first_sample` on are
  /// losses of single samples. False unless all views are on the stream of `sums`.
  bool add_up(const Forecast& forecast, std::span<const Term> terms, std::size_t first_sample,
              const TensorView& sums);
  /// After the all-reduce of those. Clips if the tally passes, and writes 0 to `is_held` if so and
  /// 1 if not. That is one float beside the sums, and what a fused optimizer calls `found_inf`.
  void judge(const TensorView& is_held);

  void finish();

  /// `first_non_finite` counts through the whole list.
  ScanResult result(Placement placement) const;
  std::span<const double> values() const;
  const Tally& tally() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// What to tell the user, once, when tensors on such a device go through a framework's operators.
std::string describe_slow_path(std::string_view device_type);

}  // namespace spikeguard::detail
