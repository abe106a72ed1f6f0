#pragma once

// Seeded curves, and what a detector makes of them.

#include <cmath>
#include <cstddef>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "spikeguard/detector.hpp"

namespace spikeguard::testing {

using Curve = std::vector<double>;
using CurveEvents = std::map<std::size_t, EventKind>;

/// `shape` gets the step and a standard normal number.
inline Curve make_curve(std::size_t steps, unsigned seed,
                        const std::function<double(double step, double noise)>& shape) {
  std::mt19937_64 random(seed);
  std::normal_distribution<double> normal;
  Curve curve(steps);
  for (std::size_t step = 0; step < steps; ++step) {
    curve[step] = shape(static_cast<double>(step), normal(random));
  }
  return curve;
}

inline Curve noisy_level(std::size_t steps, double level, double deviation, unsigned seed = 0) {
  return make_curve(steps, seed, [=](double, double noise) { return level + deviation * noise; });
}

/// The kinds of healthy loss that the defaults are meant for, by name.
inline std::map<std::string, Curve> healthy_curves(std::size_t steps, unsigned seed) {
  const auto make = [=](const auto& shape) { return make_curve(steps, seed, shape); };
  const auto falling = [](double step) { return 3 + 8 / std::sqrt(1 + step / 20); };
  return {
      {"language model", make([=](double t, double z) { return falling(t) + 0.04 * z; })},
      {"diffusion", make([](double, double z) { return 0.05 * std::exp(0.3 * z); })},
      {"crossing zero", make([](double t, double z) { return 0.2 * std::cos(t / 900) + z; })},
      {"smooth", make([](double t, double) { return 8 / (1 + t); })},
      {"quantised",
       make([=](double t, double z) { return std::round(10 * falling(t) + 0.4 * z) / 10; })},
      {"heavy-tailed",
       make([=](double t, double z) { return falling(t) + 0.1 * z * std::abs(z); })},
      {"staircase", make([](double t, double z) { return 1 / std::ceil(t / 700 + 0.1) + z / 50; })},
  };
}

inline CurveEvents events_in(const Curve& curve, const DetectorOptions& options = {}) {
  Detector detector(options);
  CurveEvents events;
  for (std::size_t step = 0; step < curve.size(); ++step) {
    if (const auto event = detector.update(curve[step]).event) events[step] = *event;
  }
  return events;
}

inline Detector detector_after(const Curve& curve, const DetectorOptions& options = {}) {
  Detector detector(options);
  for (const double value : curve) detector.update(value);
  return detector;
}

/// A loss with a spike, a NaN, a level shift, a fall and a drift.
inline Curve eventful_curve(unsigned seed) {
  Curve curve = make_curve(900, seed, [](double step, double noise) {
    const double level = step >= 300 && step < 450 ? 6 : 3;
    return level + 0.05 * noise + (step > 700 ? (step - 700) / 200 : 0);
  });
  curve[100] = 9;
  curve[200] = std::nan("");
  return curve;
}

}  // namespace spikeguard::testing
