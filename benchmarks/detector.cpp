// The detector alone, beside the usual rule: six sigmas of a window that is summed at every value.

#include "spikeguard/detector.hpp"

#include <cmath>

#include <Eigen/Core>

#include "paired.hpp"
#include "workloads.hpp"

namespace {

class SixSigmas {
 public:
  bool update(double value) {
    const double mean = window_.mean();
    const bool is_spike = value > mean + 6 * std::sqrt((window_ - mean).square().mean());
    window_[seen_++ % size] = value;
    return is_spike;
  }

 private:
  static constexpr int size = 256;
  Eigen::Array<double, size, 1> window_ = Eigen::Array<double, size, 1>::Zero();
  Eigen::Index seen_ = 0;
};

}  // namespace

int main() {
  using namespace spikeguard::bench;
  spikeguard::Detector detector;
  SixSigmas six_sigmas;
  HealthyLoss ours;
  HealthyLoss theirs;
  print_result("detector_ns", "one value",
               time_paired([&] { keep(detector.update(ours.next())); },
                           [&] { keep(six_sigmas.update(theirs.next())); }, 201, 10'000));
}
