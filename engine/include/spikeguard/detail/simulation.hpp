#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// What a guarded run's files say of a batch, beside its values.
struct Circumstances {
  /// A loss scaler dropped it.
  bool is_overflow = false;
  bool is_announced = false;
  /// It was skipped for this, which its logged values cannot show.
  std::optional<Event> refusal;
};

/// Any number of ranks in one thread, through the same sequence as the live guard.
/// It has no checkpoints and writes nothing. `replay` and the rank-count benchmark run on it.
class SimulatedJob {
 public:
  /// Throws InputError for a bad option.
  SimulatedJob(const GuardOptions& options, int ranks);
  SimulatedJob(SimulatedJob&& other) noexcept;
  SimulatedJob& operator=(SimulatedJob&& other) noexcept;
  ~SimulatedJob();

  /// One rank's value in this batch. A gradient norm is that of local gradients, and a non-finite
  /// one stands for non-finite gradients. A signal that nobody observes is not judged.
  void observe(int rank, std::size_t signal, double value, double weight = 1);
  /// Takes this all-rank value, from a log, in place of the one that the ranks' values give.
  void observe_mean(std::size_t signal, double mean);

  /// Judges the batch and moves to the next. A raise is only reported, in `Verdict::action`.
  /// Under `recover` it is the verdict that follows if experiments find nothing.
  Verdict check(const Circumstances& circumstances = {});
  /// Whether `recover` would have run the last batch again, or compared weights, for this event.
  bool would_experiment(const Event& event) const;
  /// Whether the last batch had a high value that keeps coming back, and is taken for data.
  bool recurred() const;
  /// As on rank 0.
  std::span<const Reading> readings() const;

  // To follow a guarded run

  /// The policy knows of this decision from now on.
  void follow(ExclusionLine line);
  /// Ascending.
  void set_restore_points(std::vector<std::int64_t> batches);
  /// The next check is of this batch, and those before it were left out.
  void move_to(std::int64_t batch);
  /// What the job has learnt, which a rollback takes back.
  std::string save() const;
  void load(std::string_view saved);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace spikeguard
