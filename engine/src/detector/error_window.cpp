#include "detector/error_window.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "detector/saved_fields.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {
namespace {

constexpr int errors_per_peak = 64;
constexpr int fewest_peaks = 3;
constexpr double young_share = 0.4;

}  // namespace

void ErrorWindow::push(double error) {
  ++pushed_;
  ++open_.count;
  open_.squares += error * error;
  open_.peak = std::max(open_.peak, std::abs(error));
  const int covered = open_.count * most_blocks;
  if (covered < length_ && covered < young_share * static_cast<double>(pushed_)) return;
  keep(std::exchange(open_, {}));
  summarise();
}

void ErrorWindow::keep(const Block& block) {
  total_.count += block.count;
  while (block_count_ == most_blocks ||
         (block_count_ > 0 && total_.count - blocks_[0].count >= length_)) {
    total_.count -= blocks_[0].count;
    std::shift_left(blocks_.begin(), blocks_.begin() + block_count_--, 1);
  }
  blocks_[block_count_] = block;
  blocks_[block_count_++].log_peak = block.peak > 0 ? std::log(block.peak) : 0;
}

void ErrorWindow::summarise() {
  std::array<double, most_blocks> peaks{};
  int peak_count = 0;
  total_.squares = 0;
  for (const Block& block : std::span(blocks_).first(block_count_)) {
    total_.squares += block.squares;
    // A signal that is mostly constant shows its size only where it moves.
    if (block.peak > 0) peaks[peak_count++] = block.log_peak;
  }
  const int used = std::min(peak_count, fewest_peaks + total_.count / errors_per_peak);
  if (used < peak_count) {
    std::nth_element(peaks.begin(), peaks.begin() + used, peaks.begin() + peak_count,
                     std::greater());
  }
  // The geometric mean, which one burst cannot carry off.
  const double logarithms = std::accumulate(peaks.begin(), peaks.begin() + used, 0.0);
  total_.peak = used > 0 ? std::exp(logarithms / used) : 0;
}

double ErrorWindow::spread() const {
  const double variance =
      (total_.squares + open_.squares) / std::max(total_.count + open_.count, 1);
  return std::max(std::sqrt(variance), total_.peak * (1 / normal_peak));
}

Json ErrorWindow::save() const {
  const auto saved = [](const Block& block) -> Json {
    return {{"count", block.count}, {"squares", block.squares}, {"peak", block.peak}};
  };
  Json blocks = Json::array();
  for (const Block& block : std::span(blocks_).first(block_count_)) blocks.push_back(saved(block));
  return {{"count", pushed_}, {"blocks", blocks}, {"open", saved(open_)}};
}

void ErrorWindow::load(const Fields& state) {
  const auto loaded = [](const Fields& block) -> Block {
    constexpr double most_squares = std::numeric_limits<double>::max() / (most_blocks + 2);
    return {static_cast<int>(read_saved_count(block, "count", largest_window)),
            read_saved_number(block, "squares", 0, most_squares),
            read_saved_number(block, "peak", 0, std::sqrt(most_squares))};
  };
  clear();
  pushed_ = read_saved_count(state, "count");
  for (const Json& block : state.array("blocks")) keep(loaded(Fields(block, "errors.blocks.")));
  open_ = loaded(state.object("open"));
  summarise();
}

}  // namespace spikeguard
