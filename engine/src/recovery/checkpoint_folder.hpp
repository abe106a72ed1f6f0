#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/errors.hpp"
#include "storage/files.hpp"

namespace spikeguard {

/// One versioned, checksummed file per checkpoint, named by the next batch to draw. A file holds
/// named sections of bytes; docs/formats/checkpoint.md gives the layout.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(std::filesystem::path folder, Files& files = real_files());

  /// Ascending. Files that were never finished are not among them.
  std::vector<std::int64_t> batches() const;
  std::filesystem::path path(std::int64_t batch) const;

  /// Atomic, and on disk when it returns. Replaces a checkpoint of the same batch. Throws Error.
  void write(std::int64_t batch, const std::map<std::string, std::string_view>& sections);
  /// Throws DamagedCheckpoint, or InputError for a newer format version.
  std::map<std::string, std::string> read(std::int64_t batch) const;
  /// One section, without reading the others, so no checksum vouches for it. Throws as `read` does.
  std::string peek(std::int64_t batch, std::string_view section) const;
  void remove(std::int64_t batch);

 private:
  std::filesystem::path folder_;
  Files* files_;
};

/// The file cannot be read, is cut short or fails its checksum, so an older one should be tried.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace spikeguard
