// Calls the guard and the scan, so that every library behind the engine has to link.
#include <array>
#include <cmath>

#include <spikeguard/guard.hpp>
#include <spikeguard/scan.hpp>

int main() {
  spikeguard::SingleProcess job;
  spikeguard::Guard guard(job, {.directory = "run"});
  guard.observe(2.5);
  const bool applies = guard.check().applied;
  guard.observe(std::nan(""));
  const bool skips = !guard.check().applied;

  std::array<float, 2> gradient{3, 4};
  const std::array views{spikeguard::TensorView{gradient.data(), gradient.size()}};
  const bool scans = spikeguard::Scanner().scan(views).norm == 5;
  return applies && skips && scans ? 0 : 1;
}
