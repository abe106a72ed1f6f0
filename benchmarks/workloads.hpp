#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

namespace spikeguard::bench {

/// The element counts of GPT-2 small's 148 parameters, 124 million in all.
inline std::vector<std::int64_t> gpt2_sizes() {
  constexpr std::int64_t width = 768;
  std::vector<std::int64_t> sizes{50'257 * width, 1024 * width, width, width};
  const auto add_linear = [&](std::int64_t inputs, std::int64_t outputs) {
    sizes.insert(sizes.end(), {inputs * outputs, outputs});
  };
  for (int block = 0; block < 12; ++block) {
    sizes.insert(sizes.end(), 4, width);  // Two layer norms.
    add_linear(width, 3 * width);
    add_linear(width, width);
    add_linear(width, 4 * width);
    add_linear(4 * width, width);
  }
  return sizes;
}

/// A healthy loss for ever: noise around a level. It repeats too seldom for a CPU to learn it.
class HealthyLoss {
 public:
  explicit HealthyLoss(unsigned seed = 0) : values_(1 << 16) {
    std::mt19937_64 random(seed);
    std::normal_distribution<double> noise(3, 0.02);
    for (double& value : values_) value = noise(random);
  }

  double next() { return values_[++place_]; }

 private:
  std::vector<double> values_;
  std::uint16_t place_ = 0;
};

}  // namespace spikeguard::bench
