#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// Losses are written to be of about this size, so one near zero is measured against this instead.
inline constexpr double usual_size = 1;

/// A signal's level over the whole run: where it began, its best stretch, and how far it has risen
/// since. The detector follows the level wherever it goes; this does not. Larger is worse here.
///
/// Values are taken in blocks, and a block's level is its median, so that hard batches do not move
/// it. A stretch is the mean of the last few blocks.
class Course {
 public:
  /// A rise that no single value shows.
  struct Rise {
    double level = 0;
    double from = 0;
    double limit = 0;
    std::int64_t since_batch = 0;
    /// The run is far worse than it was untrained, and is not recovering.
    bool is_ruin = false;
  };

  /// A value that was trained on.
  void push(double value, std::int64_t batch);
  /// The detector has reported a rise, which is not to be reported here again.
  void note_reported_rise();
  /// This level is meant to be, so ruin is measured from it.
  void allow(double level);
  /// The signal means something else from now on, so its best stretch is forgotten.
  void start_again();
  /// The same, and the next values are its start.
  void forget_start();
  /// The run goes on in spite of the pending rise.
  void accept_rise();
  /// The pending rise is not reported, and is found again if it lasts.
  void put_off_rise() { rise_.reset(); }

  const std::optional<Rise>& rise() const { return rise_; }
  bool is_fresh() const { return blocks_ == 0 && filled_ == 0; }
  /// The level of the untrained model.
  double start() const { return start_; }
  /// The largest size among that and the levels that were allowed.
  double size() const;
  /// The change from one value to the next while the run was well, as a share of the level.
  double noise() const { return good_noise_; }
  /// Whether the last block was as good as the best stretch, within its noise.
  bool is_well() const { return unwell_blocks_ == 0; }
  /// The first batch of the last block that was.
  std::int64_t good_batch() const { return good_batch_; }
  /// Whether no rise was reported in the last two blocks.
  bool is_steady() const { return hush_ < stretch_blocks; }
  std::int64_t rises_since_best() const { return rises_since_best_; }

  Json save() const;
  /// Throws InputError.
  void load(const Fields& state);

 private:
  static constexpr int block_length = 16;
  static constexpr int stretch_blocks = 8;

  double find_start() const;
  void close_block();
  void compare_with_best(double level, double stretch, double noise);
  void look_for_rise(double level, double stretch);
  void look_for_ruin(double level, double previous);
  template <class Self, class Visit>
  static void for_each_field(Self& self, Visit visit);

  std::array<double, block_length> block_{};
  std::int64_t filled_ = 0;
  std::int64_t block_batch_ = 0;
  /// Since the start, or the last change. The levels are those of the newest, in a ring.
  std::int64_t blocks_ = 0;
  std::array<double, stretch_blocks> levels_{};
  /// How far a block's level strays by chance.
  double stray_ = 0;

  bool has_start_ = false;
  double start_ = 0;
  double allowed_ = 0;
  double best_ = 0;
  double best_stray_ = 0;
  /// From one value to the next, as a share of the level: while the run was well, and lately.
  double good_noise_ = 0;
  double noise_ = 0;
  std::int64_t unwell_blocks_ = 0;
  std::int64_t good_batch_ = 0;
  std::int64_t rises_since_best_ = 0;

  /// The lowest stretch since the last report, and the blocks until that has left the stretch.
  double low_ = 0;
  std::int64_t low_batch_ = 0;
  std::int64_t hush_ = 0;
  std::int64_t ruinous_values_ = 0;
  std::optional<Rise> rise_;
};

}  // namespace spikeguard
