#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "record/run_log.hpp"

namespace spikeguard {

/// The bytes of TensorBoard event files: protobuf `Event` messages in checksummed records.
/// Times are seconds since 1970.

/// The beginning of a file, which tells TensorBoard to forget `batch` and later.
std::string opening_records(std::int64_t batch, double time);
/// One scalar per value, and `events` as text.
std::string row_record(const LogRow& row, double time);

/// The size of the intact records at the beginning of `bytes` that are about batches before
/// `batch`.
std::size_t size_of_records_before(std::string_view bytes, std::int64_t batch);

}  // namespace spikeguard
