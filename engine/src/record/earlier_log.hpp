#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "storage/files.hpp"

namespace spikeguard {

/// If the log `file` has rows of `batch` or later, sees to it that a copy in earlier/ holds all of
/// its rows, and returns that copy. Throws Error, or InputError if it is another program's log.
std::optional<std::filesystem::path> keep_earlier_log(const std::filesystem::path& file,
                                                      std::int64_t batch, Files& files);

/// Copies the rows of `batch` and later into the `abandoned_rows_file` of that number, as a log of
/// their own. Throws as above.
void keep_abandoned_rows(const std::filesystem::path& file, std::int64_t batch, int number,
                         Files& files);

}  // namespace spikeguard
