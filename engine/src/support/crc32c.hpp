#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace spikeguard {

/// The checksum of a TensorBoard record: CRC-32C, rotated and offset as that format asks.
inline std::uint32_t masked_crc32c(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<std::uint32_t, 256> entries{};
    for (std::uint32_t i = 0; i < entries.size(); ++i) {
      entries[i] = i;
      for (int bit = 0; bit < 8; ++bit) {
        entries[i] = entries[i] >> 1 ^ (entries[i] & 1) * 0x82f63b78U;
      }
    }
    return entries;
  }();
  std::uint32_t crc = ~0U;
  for (const char c : bytes) crc = table[(crc ^ static_cast<unsigned char>(c)) & 0xff] ^ crc >> 8;
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

}  // namespace spikeguard
