#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace spikeguard::cli {

/// Replaces `out` in one step. Throws Error if it cannot be written.
void write_result(const std::filesystem::path& out, std::string_view content);
/// Throws InputError, before any work is done, if `out` is one of the inputs or has no folder.
void check_destination(const std::filesystem::path& out, const std::vector<std::string>& inputs);

}  // namespace spikeguard::cli
