#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "storage/mount_locks.hpp"

namespace spikeguard {

enum class Lock { taken, held_by_another, unsupported };

/// An open file that grows at its end. A forked child inherits neither the file nor its lock.
class AppendFile {
 public:
  AppendFile() = default;
  AppendFile(const AppendFile&) = delete;
  AppendFile& operator=(const AppendFile&) = delete;
  virtual ~AppendFile() = default;

  /// Takes an exclusive lock until the file is closed, without waiting.
  virtual Lock try_lock() = 0;
  /// Whether its name is gone or now leads to another file, as after an editor saved it.
  virtual bool was_replaced() = 0;
  /// Whether that name leads to this file.
  virtual bool is_at(const std::filesystem::path& file) = 0;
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
  /// Fewer than `size` bytes where the file ends before.
  virtual std::string read_part(const std::filesystem::path& file, std::uint64_t offset,
                                std::uint64_t size) = 0;
  /// The names in a folder, sorted; none if there is no such folder.
  virtual std::vector<std::string> list(const std::filesystem::path& folder) = 0;
  /// The new folders are on disk when this returns. An empty path is the current folder.
  virtual void create_folders(const std::filesystem::path& folder) = 0;
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to) = 0;
  /// A file that is not there is no error.
  virtual void remove(const std::filesystem::path& file) = 0;
  /// Returns when the name of `file` is on disk.
  virtual void sync_name(const std::filesystem::path& file) = 0;
  virtual MountLocks mount_locks(const std::filesystem::path& folder);

  bool exists(const std::filesystem::path& file);
  std::string read(const std::filesystem::path& file) {
    return read_part(file, 0, std::numeric_limits<std::uint64_t>::max());
  }
  /// The same for a file that a user may have mistaken for another. Throws Error past the limit.
  std::string read_at_most(const std::filesystem::path& file, std::uint64_t mebibytes);
  /// After a crash at any moment, `file` has either its old content or all of the new.
  void replace(const std::filesystem::path& file, std::span<const std::string_view> pieces);
  void replace(const std::filesystem::path& file, std::string_view content);
};

/// `Files::replace` for content that comes piece by piece. Without `commit`, nothing changes.
class Replacement {
 public:
  Replacement(Files& files, std::filesystem::path file);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void append(std::string_view bytes) { out().append(bytes); }
  void commit();

 private:
  AppendFile& out();

  Files& files_;
  std::filesystem::path file_;
  std::filesystem::path partial_;
  std::unique_ptr<AppendFile> out_;
  bool is_committed_ = false;
};

/// `replace` writes under the file's name plus this, which a crash can leave behind.
inline constexpr std::string_view partial_suffix = ".partial";

Files& real_files();

/// These take a type whose layout is the stored one, such as Boost.Endian's numbers.
template <class Stored>
std::string bytes_of(const Stored& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}
/// Bytes that are missing count as zeros.
template <class Stored>
Stored from_bytes(std::string_view bytes) {
  Stored value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace spikeguard
