#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace spikeguard::bench {

/// Loads every byte with the CPU's widest vectors and does next to nothing with it: the floor under
/// any scan. The work is cut up once, ahead of time.
class PlainRead {
 public:
  void add(std::span<const std::byte> bytes);
  void run(int threads);

 private:
  std::vector<std::span<const std::byte>> pieces_;
};

}  // namespace spikeguard::bench
