#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

// Reads TensorBoard's event files, which are protobuf `Event` messages in checksummed records.
namespace spikeguard {

/// A record is an event's size, the size's checksum, the event, and the event's checksum.
struct EventRecord {
  /// How far the record could be read. From `unfinished` on, `event_size` is known.
  enum class State { no_size, bad_size, unfinished, bad_event, intact };
  static constexpr std::size_t frame_size = 16;

  State state = State::no_size;
  std::uint64_t event_size = 0;
  std::string_view event;
};

/// The record that `bytes` begins with.
EventRecord first_record(std::string_view bytes);

struct EventScalars {
  double wall_time = 0;
  std::int64_t step = 0;
  /// Tags point into the event's bytes.
  std::vector<std::pair<std::string_view, double>> values;
};

/// The scalars of an event, held as simple values or as tensors with one element. Anything else in
/// it, and anything after a malformed field, is passed over.
EventScalars scalars_of_event(std::string_view event);

}  // namespace spikeguard
