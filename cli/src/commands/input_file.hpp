#pragma once

#include <filesystem>
#include <string>

#include "spikeguard/detail/record.hpp"

// Files that the user named. Each call throws InputError if its file cannot be used.
namespace spikeguard::cli {

/// An excluded-batches file. Its warnings go to standard error.
ExclusionRecord read_with_notes(const std::filesystem::path& file);

}  // namespace spikeguard::cli
