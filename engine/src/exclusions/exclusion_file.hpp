#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "exclusions/exclusions.hpp"
#include "storage/files.hpp"

namespace spikeguard {

inline constexpr std::string_view exclusion_file_name = "excluded_batches.jsonl";

struct ExclusionRecord {
  DataOrder order;
  Exclusions exclusions;
  /// For the user, such as that a torn last line was left out.
  std::vector<std::string> warnings;
};

/// `path` itself, or the excluded-batches file in it if it is a folder.
std::filesystem::path exclusion_path(const std::filesystem::path& path);

/// Reads a file without locking or changing it. Throws InputError that names the file and line.
ExclusionRecord read_exclusions(const std::filesystem::path& file);

/// The one writer of an excluded-batches file. It holds a lock on it for as long as it lives.
class ExclusionFile {
 public:
  /// Opens or creates the file, and cuts off a torn last line. Throws InputError, with the file
  /// left as it was, if it is locked, damaged, unwritable or was written for another order.
  ExclusionFile(const std::filesystem::path& file, const DataOrder& order,
                Files& files = real_files());

  /// What the file held when it was opened.
  const ExclusionRecord& record() const { return record_; }
  /// The lines are on disk when this returns. Throws Error and leaves none of them if not.
  void append(std::span<const ExclusionLine> lines);

 private:
  std::unique_ptr<AppendFile> file_;
  ExclusionRecord record_;
};

}  // namespace spikeguard
