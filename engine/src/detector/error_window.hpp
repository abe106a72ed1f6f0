#pragma once

#include <array>
#include <cstdint>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {

/// How large the recent prediction errors are.
///
/// The window is kept as a few blocks, each with a sum of squares and a peak, so its length costs
/// neither time nor memory. Nothing is ever subtracted: rounding errors cannot pile up, and a
/// block leaves no trace once it is out. Early blocks are short, so that the window holds about
/// the last third of a young run and soon forgets its steep start.
class ErrorWindow {
 public:
  /// The largest of 64 normal errors, in standard deviations.
  static constexpr double normal_peak = 2.5;

  explicit ErrorWindow(int length) : length_(length) {}

  void push(double error);
  void clear() { *this = ErrorWindow(length_); }

  /// The standard deviation, or more where the peaks show a heavier tail than the normal one.
  double spread() const;

  Json save() const;
  /// Throws InputError.
  void load(const Fields& state);

 private:
  static constexpr int most_blocks = 16;

  struct Block {
    int count = 0;
    double squares = 0;
    double peak = 0;
    double log_peak = 0;
  };

  void keep(const Block& block);
  void summarise();

  int length_;
  std::int64_t pushed_ = 0;
  /// Oldest first.
  std::array<Block, most_blocks> blocks_;
  int block_count_ = 0;
  Block open_;
  /// All of `blocks_`, with their typical peak.
  Block total_;
};

}  // namespace spikeguard
