#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace spikeguard::logs {

struct EventScalars {
  std::int64_t step = 0;
  /// Tags point into the event's bytes.
  std::vector<std::pair<std::string_view, double>> values;
};

/// The scalars of a serialised `tensorflow.Event`, held as simple values or as tensors with one
/// element. Anything else in it, and anything after a malformed field, is passed over.
EventScalars scalars_of_event(std::string_view bytes);

/// An unsigned number of up to eight bytes, lowest first.
std::uint64_t little_endian(std::string_view bytes);

}  // namespace spikeguard::logs
