#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {

/// What a rank trains on in one batch.
using Plan = std::vector<detail::Part>;

Plan whole_batch(detail::BatchRunner& batch);
/// Without the line's samples, and weighted so that each of the others, on any rank, counts as it
/// did before. If `keeps_count`, a micro-batch that is left empty is replaced by one that counts
/// for nothing, since a wrapper's collectives need every pass.
Plan thinned_batch(detail::BatchRunner& batch, const RecoveryLine& line, int rank,
                   bool keeps_count);
/// Some samples of a micro-batch. One alone is taken twice, since BatchNorm refuses it.
detail::Part part_of(std::size_t micro_batch, std::vector<std::int64_t> places);

/// 0 if there are none.
double mean_of(std::span<const double> losses);
/// Of each part's mean, by the parts' factors.
double mean_of(const Plan& plan, std::span<const detail::Losses> losses);

/// What a pass with gradients gave on this rank.
struct TrainedPass {
  std::vector<detail::Observation> observations;
  std::vector<detail::Losses> losses;
  std::string origin;
};

/// Runs one batch's passes on all ranks together. A trial without gradients leaves no trace: it
/// begins with the buffers and generators that the batch's own pass began with, and puts back those
/// that it ended with. All calls that are not const are collective.
class Trials {
 public:
  /// The snapshot whose weights are tried; empty for the present ones.
  using Slot = std::optional<int>;

  /// Adds the cost of each trial to `spent`, which is the same on every rank.
  Trials(detail::GuardedRun& run, Communicator& communicator, detail::Adapter& adapter,
         detail::BatchRunner& batch, double& spent)
      : run_(run), communicator_(communicator), adapter_(adapter), batch_(batch), spent_(spent) {}

  /// The batch's own pass. Any after the first replaces the one before, and is paid for.
  /// `once_queued` is called before any of its values is read.
  void train(Plan plan, bool probed = false, const std::function<void()>& once_queued = {});
  /// In place of that, where the caller has run the pass. Its losses are not known until `measure`.
  void adopt() { plan_ = whole_batch(batch_); }
  bool is_adopted() const { return !has_trained_; }
  void measure();
  const Plan& plan() const { return plan_; }
  const TrainedPass& pass() const { return pass_; }
  double own_loss() const { return mean_of(plan_, pass_.losses); }
  /// Of the gradients as they are now; NaN if one is not finite. Local.
  double own_gradient_norm();
  /// Whether `has_finite_gradient` has overwritten the gradients of that pass.
  bool has_lost_the_pass() const { return has_lost_the_pass_; }

  /// `share` is how much of a batch it stands for. Empty if the part cannot be run by itself.
  std::optional<detail::Losses> evaluate(const detail::Part& part, Slot slot = {},
                                         double share = 1);
  std::optional<std::vector<detail::Losses>> evaluate(const Plan& parts, Slot slot = {},
                                                      double share = 1);
  /// The mean loss of the plan.
  double evaluate_plan(Slot slot = {});
  bool has_finite_gradient(const Plan& parts, Slot slot = {}, double share = 1);
  /// Whether the batch has the line's samples at their places, as far as any rank can tell.
  bool holds_the_samples_of(const RecoveryLine& line);
  /// Keeps a micro-batch of this pass, with the generators that it began with. Local.
  void keep_as_known();
  /// Puts the mean losses of the same data into the batch's row, as evidence for the user. Local.
  void log_probe(double now, double under_older_weights);

  /// Each rank's numbers, in rank order.
  std::vector<std::vector<double>> share(std::span<const double> own);
  std::vector<int> ranks_where(bool holds);
  double mean_over_ranks(double own);
  double largest_over_ranks(double own);
  std::string host_of(int rank);

  detail::BatchRunner& batch() const { return batch_; }
  bool has_local_gradients() const { return adapter_.gradients().has(Placement::local); }
  int rank() const { return communicator_.rank(); }
  int ranks() const { return communicator_.size(); }
  double spent() const { return spent_; }

 private:
  void begin_again(const Plan& parts);

  detail::GuardedRun& run_;
  Communicator& communicator_;
  detail::Adapter& adapter_;
  detail::BatchRunner& batch_;
  double& spent_;
  Plan plan_;
  TrainedPass pass_;
  bool has_trained_ = false;
  bool has_lost_the_pass_ = false;
};

}  // namespace spikeguard
