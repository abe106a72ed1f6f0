#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>

namespace spikeguard {

template <std::unsigned_integral T>
void put_little_endian(std::string& out, T value) {
  for (std::size_t i = 0; i < sizeof(T); ++i) out += static_cast<char>(value >> (8 * i) & 0xff);
}

/// `bytes` must hold the whole number.
template <std::unsigned_integral T>
T get_little_endian(std::string_view bytes, std::size_t at = 0) {
  T value = 0;
  for (std::size_t i = 0; i < sizeof(T); ++i) {
    value |= static_cast<T>(static_cast<unsigned char>(bytes[at + i])) << (8 * i);
  }
  return value;
}

}  // namespace spikeguard
