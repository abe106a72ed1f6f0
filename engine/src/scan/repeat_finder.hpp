#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace spikeguard::scanning {

/// Finds the items of a list that repeat an earlier one. A hash table of indices with linear
/// probing, because the standard containers allocate for every item at every step.
class RepeatFinder {
 public:
  /// Begins a list of `size` items.
  void reset(std::size_t size) {
    slots_.assign(std::bit_ceil(2 * size + 2), vacant);
    shift_ = 64 - std::countr_zero(slots_.size());
  }

  /// The first index given so far for which `same` holds, or else `index`. Items that are the same
  /// have the same `address`.
  template <class Same>
  std::size_t first(std::size_t index, const void* address, Same same) {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    std::size_t slot = (reinterpret_cast<std::uintptr_t>(address) * golden_ratio) >> shift_;
    for (; slots_[slot] != vacant; slot = (slot + 1) & (slots_.size() - 1)) {
      if (same(slots_[slot])) return slots_[slot];
    }
    slots_[slot] = index;
    return index;
  }

 private:
  static constexpr std::size_t vacant = SIZE_MAX;
  std::vector<std::size_t> slots_;
  int shift_ = 0;
};

}  // namespace spikeguard::scanning
