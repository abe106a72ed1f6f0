#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include <boost/crc.hpp>

// TensorBoard event files at any time of writing, made without the engine's own writer.
namespace spikeguard::logs::test {

template <class Number>
std::string bytes_of(Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
  return {bytes.begin(), bytes.end()};
}

inline std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + bytes_of(std::rotr<std::uint32_t>(castagnoli.checksum(), 15) + 0xA282EAD8);
}

/// A protobuf field of fewer than 128 bytes.
inline std::string short_field(int number, const std::string& bytes) {
  return std::string{static_cast<char>((number * 8) + 2), static_cast<char>(bytes.size())} + bytes;
}

/// `step` is below 16,384, and always takes two bytes.
inline std::string framed_event(double time, int step, const std::string& rest) {
  const std::string step_field{'\x10', static_cast<char>(128 + (step % 128)),
                               static_cast<char>(step / 128)};
  const std::string event = '\x09' + bytes_of(time) + step_field + rest;
  return with_checksum(bytes_of<std::uint64_t>(event.size())) + with_checksum(event);
}

/// An event file with one loss for each of these steps, a second apart from `time` on.
inline std::string event_file(int first, int last, float loss, double time,
                              const std::string& tag = "loss") {
  const std::string summary =
      short_field(5, short_field(1, short_field(1, tag) + '\x15' + bytes_of(loss)));
  std::string bytes = framed_event(time, 0, short_field(3, "brain.Event:2"));
  for (int step = first; step <= last; ++step) bytes += framed_event(++time, step, summary);
  return bytes;
}

}  // namespace spikeguard::logs::test
