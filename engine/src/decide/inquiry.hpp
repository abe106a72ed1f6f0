#pragma once

#include <vector>

namespace spikeguard {

/// Whether the weights are worse than older ones. Each next batch is run under both, and the
/// differences are held against their own noise. So hard data, which both find hard, is no damage.
class Inquiry {
 public:
  /// `doubtful` weights are somewhat worse. To trust them would let a slow decay pass in small
  /// steps.
  enum class Answer { open, well, doubtful, worse, grown };

  /// The weights are worse if by more than `margin`, and with none they must show a gain. Those
  /// that have grown out of proportion must be better by `least_gain`, which is 0 for others.
  explicit Inquiry(double margin, double least_gain = 0)
      : margin_(margin), least_gain_(least_gain) {}

  /// One batch's loss now, and under the older weights.
  Answer add(double now, double then);
  /// Whether they are still worse with this added to the mean, for data that the batches lacked.
  bool is_worse_with(double difference) const { return mean() + difference >= margin_; }
  /// The same question, for other older weights.
  Inquiry anew() const { return Inquiry(margin_, least_gain_); }
  bool has_grown() const { return least_gain_ > 0; }
  /// Of the differences, and of the losses under the older weights.
  double mean() const;
  double mean_then() const { return sum_then_ / count(); }
  int count() const { return static_cast<int>(differences_.size()); }

 private:
  double margin_;
  double least_gain_;
  std::vector<double> differences_;
  double sum_then_ = 0;
};

}  // namespace spikeguard
