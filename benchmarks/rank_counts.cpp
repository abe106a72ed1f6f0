// False alarms and caught faults from 1 to 4,096 simulated ranks; docs/detector.md has the method.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "analysis/log_reader.hpp"
#include "cli/flags.hpp"
#include "spikeguard/errors.hpp"
#include "support/rank_trial.hpp"

namespace spikeguard {
namespace {

/// Splits a curve into its running median and the rest, and draws the rest anew from nearby steps.
class ResampledLoss {
 public:
  explicit ResampledLoss(const std::vector<double>& curve) {
    for (std::size_t step = 0; step < curve.size(); ++step) {
      // The start is steep, so the median stays centred there.
      const std::size_t half = std::min(step, std::size_t{15});
      const std::size_t last = std::min(step + half, curve.size() - 1);
      std::vector<double> near(&curve[step - half], &curve[last] + 1);
      const auto median = near.begin() + std::ssize(near) / 2;
      std::ranges::nth_element(near, median);
      trend_.push_back(*median);
      rest_.push_back(curve[step] - *median);
    }
  }

  std::size_t steps() const { return trend_.size(); }
  double operator()(std::size_t step, std::mt19937_64& random) const {
    constexpr std::size_t reach = 1000;
    const std::size_t first = step - std::min(step, reach);
    const std::size_t end = std::min(step + reach, steps());
    return trend_[step] + rest_[first + random() % (end - first)];
  }

 private:
  std::vector<double> trend_;
  std::vector<double> rest_;
};

std::vector<double> finite_losses(const std::string& path) {
  logs::LogReader reader(path, {});
  std::vector<double> losses;
  for (logs::Row row; reader.next(row);) {
    if (row.loss && std::isfinite(*row.loss)) losses.push_back(*row.loss);
  }
  if (losses.size() < 1000) {
    throw InputError(
        fmt::format("the log has {} finite losses, but 1000 are needed", losses.size()));
  }
  return losses;
}

void print_table(const ResampledLoss& loss) {
  fmt::print(
      "| Ranks | False alarms per 10,000 | 4x on one rank | 2x on all | 1.25x on all |\n"
      "|---|---|---|---|---|\n");
  for (const int ranks : {1, 2, 8, 64, 256, 1024, 4096}) {
    const auto caught = [&](testing::RankFault fault) {
      const testing::RankTrial trial = testing::run_rank_trial(loss.steps(), loss, ranks, fault);
      return 100.0 * trial.caught / trial.faults;
    };
    const double alarms = testing::run_rank_trial(loss.steps(), loss, ranks).false_alarms;
    fmt::print("| {} | {:.1f} | {:.1f}% | {:.1f}% | {:.1f}% |\n", ranks,
               1e4 * alarms / static_cast<double>(loss.steps()), caught({4, false}),
               caught({2, true}), caught({1.25, true}));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace spikeguard

int main(int argc, char** argv) {
  using namespace spikeguard;
  return exit_code_of("bench_rank_counts", [&] {
    if (argc != 2) throw InputError("give one argument: the log of a healthy run");
    print_table(ResampledLoss(finite_losses(argv[1])));
    return exit_done;
  });
}
