#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace spikeguard {

/// An open file that grows at its end.
class AppendFile {
 public:
  AppendFile() = default;
  AppendFile(const AppendFile&) = delete;
  AppendFile& operator=(const AppendFile&) = delete;
  virtual ~AppendFile() = default;

  /// Takes an exclusive lock until the file is closed; false if another writer holds it.
  virtual bool try_lock() = 0;
  virtual std::uint64_t size() = 0;
  virtual void append(std::string_view bytes) = 0;
  virtual void truncate(std::uint64_t size) = 0;
  /// Returns when the content is on disk.
  virtual void sync() = 0;
};

/// Every file operation that a run makes, so that a test can fail any one of them. Each throws
/// Error with the path and the system's reason.
class Files {
 public:
  Files() = default;
  Files(const Files&) = delete;
  Files& operator=(const Files&) = delete;
  virtual ~Files() = default;

  /// Creates the file if it is not there.
  virtual std::unique_ptr<AppendFile> open(const std::filesystem::path& file) = 0;
  virtual std::string read(const std::filesystem::path& file) = 0;
  /// The names in a folder, sorted; none if there is no such folder.
  virtual std::vector<std::string> list(const std::filesystem::path& folder) = 0;
  virtual void create_folders(const std::filesystem::path& folder) = 0;
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to) = 0;
  virtual void remove(const std::filesystem::path& file) = 0;
  /// Returns when the name of `file` is on disk.
  virtual void sync_name(const std::filesystem::path& file) = 0;

  /// After a crash at any moment, `file` has either its old content or all of the new.
  void replace(const std::filesystem::path& file, std::span<const std::string_view> pieces);
  void replace(const std::filesystem::path& file, std::string_view content);
};

Files& real_files();

}  // namespace spikeguard
