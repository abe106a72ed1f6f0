// A user's program, built with -O3 -ffast-math: its compiler assumes that there is no NaN, and its
// start-up code makes the CPU read subnormal numbers as zero.

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "spikeguard/scan.hpp"
#include "support/known_leaks.hpp"

namespace {

bool flushes_to_zero() {
  volatile float smallest_normal = 0x1p-126F;
  volatile float half = smallest_normal / 2;
  return half == 0;
}

}  // namespace

int main() {
  int failures = 0;
  const auto expect = [&](bool holds, const char* what) {
    if (!holds) std::printf("failed: %s\n", what);
    failures += holds ? 0 : 1;
  };
  expect(flushes_to_zero(), "-ffast-math turns on flush-to-zero");

  constexpr std::uint32_t smallest_float = 1, nan = 0x7fc0'0000, infinity = 0x7f80'0000;
  std::vector<std::uint32_t> floats(1024 * 1024 + 2, smallest_float);
  floats[5] = nan;
  floats.back() = infinity;
  const std::vector<spikeguard::TensorView> views{{.data = floats.data(), .size = floats.size()}};

  spikeguard::Scanner scanner;
  for (const int threads : {1, 2}) {
    scanner.set_threads(threads);
    const spikeguard::ScanResult result = scanner.scan(views);
    expect(result.non_finite == 2 && result.first_non_finite == 0, "NaN and infinity are found");
    expect(std::abs(result.norm / (1024 * 0x1p-149) - 1) < 1e-6, "subnormal numbers count");
  }
  scanner.zero_non_finite(views);
  scanner.scale(views, 4);
  expect(floats[5] == 0 && floats.back() == 0, "NaN and infinity are zeroed");
  expect(floats[6] == 4 * smallest_float, "subnormal numbers are scaled");
  expect(flushes_to_zero(), "the program keeps its floating-point mode");
  return failures;
}
