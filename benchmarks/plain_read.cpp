// Highway compiles this file once for each instruction set.

#include "plain_read.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "paired.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plain_read.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace spikeguard::bench::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

bool any_bit_set(const std::uint8_t* data, std::size_t size) {
  const hn::ScalableTag<std::uint8_t> bytes;
  const std::size_t lanes = hn::Lanes(bytes);
  auto seen = hn::Zero(bytes);
  std::size_t at = 0;
  for (; at + 4 * lanes <= size; at += 4 * lanes) {
    const auto load = [&](std::size_t k)
                          HWY_ATTR { return hn::LoadU(bytes, data + at + k * lanes); };
    seen = hn::Or(seen, hn::Or(hn::Or(load(0), load(1)), hn::Or(load(2), load(3))));
  }
  std::uint8_t rest = 0;
  for (; at < size; ++at) rest |= data[at];
  return rest != 0 || !hn::AllTrue(bytes, hn::Eq(seen, hn::Zero(bytes)));
}

}  // namespace spikeguard::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace spikeguard::bench {

HWY_EXPORT(any_bit_set);

void PlainRead::add(std::span<const std::byte> bytes) {
  constexpr std::size_t most = 1 << 20;
  for (std::size_t at = 0; at < bytes.size(); at += most) {
    pieces_.push_back(bytes.subspan(at, std::min(most, bytes.size() - at)));
  }
}

void PlainRead::run(int threads) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < pieces_.size(); i = next++) {
      const auto* data = reinterpret_cast<const std::uint8_t*>(pieces_[i].data());
      keep(HWY_DYNAMIC_DISPATCH(any_bit_set)(data, pieces_[i].size()));
    }
  };
  if (threads == 1) return work();
#pragma omp parallel num_threads(threads)
  work();
}

}  // namespace spikeguard::bench
#endif
