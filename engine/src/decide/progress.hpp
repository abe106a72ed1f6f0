#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "decide/inquiry.hpp"
#include "decide/rates.hpp"
#include "decide/sample_limit.hpp"

namespace spikeguard {

/// Whether training is getting anywhere, and which restore points are known to be sound. At each
/// new point it *looks* at the median loss since the last. A new best level costs nothing and makes
/// that point trusted; anything else may call for an inquiry. It is the same on every rank, but for
/// `samples`. docs/recovery.md gives the rules.
class Progress {
 public:
  struct Point {
    std::int64_t batch = 0;
    std::int64_t step = 0;
    /// The rate that the run had there, and whether it had long had it.
    double rate = 0;
    bool was_held = false;
  };

  /// Whether a restore point is due at this step. They lie ever wider apart.
  static bool is_time_to_look(std::int64_t step);

  /// Oldest first. The last is the *anchor*.
  const std::vector<Point>& trusted() const { return trusted_; }
  /// The batch of the last point that was offered; negative if there is none.
  std::int64_t newest_point() const { return newest_point_; }
  /// A point that the run has gone back to is trusted `with_its_level`, which is then the one to
  /// beat.
  enum class Trust { if_earned, at_once, with_its_level };
  /// The next value is looked at.
  void offer(std::int64_t batch, std::int64_t step, Trust trusted);
  bool will_look() const { return will_look_; }

  /// Takes the value of an applied batch. Returns whether it is the hardest since the anchor, of
  /// those that are far above the level.
  bool learn(double value);
  /// The share of those among the batches since the anchor.
  double share_of_hard(std::int64_t step) const;
  /// Follows `learn`, if it `will_look`. `growth` gives how much the weights have grown since a
  /// point. Returns the inquiry that the level calls for, if any.
  std::optional<Inquiry> look(std::int64_t step, bool is_in_trouble,
                              const std::function<double(const Point&)>& growth);
  /// After a look: whether a young run has made its first gain, and then little more.
  bool has_stalled_at_the_start(std::int64_t step) const;
  /// For when the level can only be held against itself: whether the setback is beyond doubt.
  bool has_clear_setback() const;
  /// Whether the anchor is so old that the level should be measured afresh.
  bool is_stale(std::int64_t step) const;
  /// The state is sound: the newest point is trusted, and the present level is the one to beat.
  void accept(std::int64_t step);
  /// The points after this one have turned out worse than it.
  void distrust_after(std::int64_t batch) {
    std::erase_if(trusted_, [&](const Point& point) { return point.batch > batch; });
  }
  /// An inquiry has left doubts, or hard data needs time to be taken in. The anchor stays, and the
  /// next inquiry waits.
  void put_off(std::int64_t step) {
    quiet_until_ = step + std::max<std::int64_t>(24, (step - accepted_step_) / 4);
  }
  bool is_put_off(std::int64_t step) const { return step < quiet_until_; }
  /// The user has announced a change of the loss.
  void start_again();

  /// Whether the last look has ended in trust.
  bool is_well() const { return level_ == best_; }
  double start() const { return start_; }
  double level() const { return level_; }
  double best() const { return best_; }
  /// What training has gained in all, by which a setback is measured.
  double scale() const;
  /// Whether the schedule has raised the rate again, to one that the run has borne before.
  bool has_restarted() const;
  /// Whether a step since the anchor was taken at many times its rate.
  bool has_rate_jumped() const;

  void learn_rate(std::int64_t step, double scheduled, double factor);
  const Rates& rates() const { return rates_; }

  Json save() const;
  /// Throws InputError.
  void load(const Fields& state);

  SampleLimit samples;
  /// The loss at batches 0, 1, 2, 4 and so on.
  std::map<std::int64_t, double> trail;
  /// The highest learning rate that the run was set up with; 0 if it was joined later.
  double given_rate = 0;

 private:
  static constexpr double unknown = std::numeric_limits<double>::infinity();
  void trust(const Point& point);

  std::vector<Point> trusted_;
  std::optional<Point> candidate_;
  std::int64_t newest_point_ = -1;
  bool will_look_ = false;
  bool accepts_next_ = false;

  std::vector<double> window_;
  double start_ = unknown;
  double level_ = unknown;
  double best_ = unknown;
  // The level before the last look. Only that look needs it, so it is not saved.
  double earlier_level_ = unknown;
  // The standard errors of the last level and of the best.
  double noise_ = 0;
  double best_noise_ = 0;
  std::int64_t accepted_step_ = 0;
  std::int64_t quiet_until_ = 0;
  std::int64_t looks_in_setback_ = 0;
  std::int64_t hard_batches_ = 0;
  double hardest_ = 0;

  Rates rates_;
  // The highest rate at which the level has improved, and the highest since the anchor.
  double proven_rate_ = 0;
  double highest_rate_ = 0;
};

}  // namespace spikeguard
