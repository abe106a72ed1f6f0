#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>

// A healthy step on a device. What would pass is known before the batch's values are, so the device
// can add up a rank's part of the verdict's all-reduce, hold the result against the limits, clip,
// and let a fused optimizer step, all before the host has seen a number. That is a *tally*. It only
// ever anticipates the verdict "apply, with no event"; docs/gpu.md describes it.
namespace spikeguard::detail {

/// The places in the verdict's all-reduce. Two for each signal follow: its sum, and its weight.
enum Slot : std::size_t {
  place_slot,
  place_squared_slot,
  reports_slot,
  /// A device could not do its part, so all ranks add up again from the host.
  doubt_slot,
  averaged_parts_slot,
  squares_slot,
  huge_squares_slot,
  next_batch_slot,
  same_gradients_slot,
  first_signal_slot,
};

/// What a rank can tell the others in that all-reduce, which spares them a collective of its own.
enum class Claim {
  /// The data for the next batch is in hand.
  has_next_batch,
  /// The same parameters have gradients as when the ranks last compared that.
  has_same_gradients,
};

inline constexpr std::size_t most_tallied_signals = 16;
using SlotValues = std::array<double, first_signal_slot + (2 * most_tallied_signals)>;

/// Empty at first. A NaN is in none.
struct Range {
  double low = 1;
  double high = 0;

  constexpr bool holds(double value) const { return value >= low && value <= high; }
};

/// Numbers whose squares, products and sums stay finite.
inline constexpr double largest_tallied = 1e100;

/// What the engine knows of a verdict before the batch's values. It is plain bytes.
struct Forecast {
  int ranks = 1;
  /// The loss, the gradient norm, then the user's.
  std::size_t signals = 0;
  /// This rank's part of the all-reduce, without the values.
  SlotValues sums{};
  /// For each signal, where this rank's value and the mean of all are no event.
  std::array<Range, most_tallied_signals> own{};
  std::array<Range, most_tallied_signals> mean{};
  /// The same for the loss of one sample.
  Range sample;
  double max_norm = std::numeric_limits<double>::infinity();
  /// Nothing but the values can keep this batch from being applied as it is.
  bool may_pass = false;

  constexpr std::size_t slots() const { return first_signal_slot + (2 * signals); }
};

/// What the device made of it.
struct Tally {
  /// Over all ranks.
  SlotValues sums{};
  /// What the gradients were multiplied by.
  double clip_factor = 1;
  /// If not, the gradients are as they were, and a step that was queued has done nothing.
  bool has_passed = false;
};

/// What to multiply gradients by to clip them to `max_norm`; the formula is PyTorch's.
constexpr double clip_factor(double norm, double max_norm) {
  return std::min(1.0, max_norm / (norm + 1e-6));
}

/// The part of an adapter that makes a tally. `take_observations` follows it, and does not wait.
class Tallier {
 public:
  Tallier() = default;
  Tallier(const Tallier&) = delete;
  Tallier& operator=(const Tallier&) = delete;
  virtual ~Tallier() = default;

  /// Queues the scan, the verdict's all-reduce and the clipping. False, with no collective made, if
  /// the device does not hold all that they need.
  virtual bool begin(const Forecast& forecast) = 0;
  /// Queues a step of the optimizers, but not of the schedulers, that takes effect only if the
  /// tally passes. False if the optimizers cannot do that with the same bits as otherwise.
  virtual bool queue_step(double lr_scale) = 0;
  /// The one wait.
  virtual Tally end() = 0;
};

}  // namespace spikeguard::detail
