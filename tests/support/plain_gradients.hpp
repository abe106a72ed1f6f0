#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "spikeguard/guard.hpp"

namespace spikeguard::test {

/// Gradients in plain vectors, all of one placement, named "p0", "p1" and so on.
class PlainGradients final : public Gradients {
 public:
  PlainGradients(Communicator& communicator, std::vector<std::vector<double>> given,
                 Placement placement = Placement::local)
      : values(std::move(given)), communicator_(communicator), placement_(placement) {}

  bool has(Placement placement) const override { return placement == placement_; }
  ScanResult scan(Placement /*placement*/) override {
    const auto known = std::exchange(known_scan, std::nullopt);
    return known ? *known : scanner_.scan(views());
  }
  std::string name(Placement /*placement*/, std::size_t tensor) const override {
    return "p" + std::to_string(tensor);
  }
  std::vector<std::pair<std::string, double>> norms() override {
    scanner_.scan(views());
    std::vector<std::pair<std::string, double>> norms;
    for (const double norm : scanner_.norms()) {
      norms.emplace_back(name(placement_, norms.size()), norm);
    }
    return norms;
  }
  std::optional<std::string> non_finite_weight() override { return bad_weight; }
  void zero_non_finite(Placement /*placement*/) override { scanner_.zero_non_finite(views()); }
  void scale(Placement /*placement*/, double factor) override { scanner_.scale(views(), factor); }
  void average() override {
    ++averagings;
    for (auto& tensor : values) communicator_.sum(tensor);
    scale(placement_, 1.0 / communicator_.size());
  }

  std::vector<std::vector<double>> values;
  std::optional<std::string> bad_weight;
  /// The answer to the next `scan`.
  std::optional<ScanResult> known_scan;
  int averagings = 0;

 private:
  std::vector<TensorView> views() {
    std::vector<TensorView> views;
    views.reserve(values.size());
    for (auto& tensor : values) views.push_back({tensor.data(), tensor.size(), ScalarType::fp64});
    return views;
  }

  Communicator& communicator_;
  Placement placement_;
  Scanner scanner_;
};

/// Between -0.05 and 0.05, and fixed by its arguments.
inline double jitter(std::int64_t batch, int rank = 0) {
  std::mt19937_64 random((batch * 4096) + rank);
  return (static_cast<double>(random() >> 11U) * 0x1p-53 - 0.5) / 10;
}

/// Options that print nothing, and collect rank 0's reports if `reports` is given.
inline GuardOptions quietly(GuardOptions options = {}, std::string* reports = nullptr) {
  options.log = [reports](std::string_view text) {
    if (reports != nullptr) *reports += std::string(text) + "\n";
  };
  return options;
}

inline Verdict check_loss(Guard& guard, double loss, Gradients* gradients = nullptr) {
  guard.observe(loss);
  return guard.check({.gradients = gradients});
}

/// Healthy batches, with a loss near 2 and a gradient norm near 1.
inline void warm_up(Guard& guard, Communicator& communicator, int batches = 60,
                    Placement placement = Placement::local) {
  for (int i = 0; i < batches; ++i) {
    const double noise = jitter(guard.position().batch, communicator.rank());
    const double shared = placement == Placement::local ? noise : jitter(guard.position().batch);
    PlainGradients gradients(communicator, {{0.6 + shared}, {0.8, 0}}, placement);
    if (!check_loss(guard, 2 + noise, &gradients).events.empty()) throw Error("a false alarm");
  }
}

}  // namespace spikeguard::test
