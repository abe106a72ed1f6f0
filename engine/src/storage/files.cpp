#include "storage/files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"
#include "storage/descriptor.hpp"

namespace spikeguard {
namespace {

std::filesystem::path folder_or_current(const std::filesystem::path& folder) {
  return folder.empty() ? "." : folder;
}

struct stat status_of_open_file(const Descriptor& file, const std::filesystem::path& path) {
  struct stat status = {};
  if (::fstat(file.get(), &status) < 0) throw_file_error("examine", path);
  return status;
}

class PosixAppendFile final : public AppendFile {
 public:
  explicit PosixAppendFile(const std::filesystem::path& path)
      : path_(path), file_(path, O_RDWR | O_CREAT | O_APPEND) {
    if (file_.get() < 0) throw_file_error("write", path_);
    if (!S_ISREG(status_of_open_file(file_, path_).st_mode)) {
      throw Error(fmt::format("cannot write {}: not a regular file", printable(path_.native())));
    }
    // The program may change its working folder while the file is open.
    std::error_code ignored;
    absolute_ = std::filesystem::absolute(path_, ignored);
  }

  // A child between its spawn and its exec still shares the descriptor, so closing is not enough.
  ~PosixAppendFile() override {
    if (locked_) ::flock(file_.get(), LOCK_UN);
  }

  Lock try_lock() override {
    locked_ = despite_signals([&] { return ::flock(file_.get(), LOCK_EX | LOCK_NB); }) == 0;
    if (locked_) return Lock::taken;
    if (errno == EWOULDBLOCK || errno == EACCES) return Lock::held_by_another;
    // Lustre without its flock option, and NFS without a lock daemon.
    if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) return Lock::unsupported;
    throw_file_error("lock", path_);
  }

  bool was_replaced() override { return !is_at(absolute_); }

  bool is_at(const std::filesystem::path& file) override {
    // NFS answers ESTALE for a file that another host has removed.
    struct stat opened = {};
    if (::fstat(file_.get(), &opened) < 0) {
      if (errno == ESTALE) return false;
      throw_file_error("examine", path_);
    }
    struct stat named = {};
    if (::stat(file.c_str(), &named) < 0) {
      return errno != ENOENT && errno != ENOTDIR && errno != ESTALE;
    }
    return named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
  }

  std::uint64_t size() override {
    return static_cast<std::uint64_t>(status_of_open_file(file_, path_).st_size);
  }

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const auto written =
          despite_signals([&] { return ::write(file_.get(), bytes.data(), bytes.size()); });
      if (written <= 0) throw_file_error("write", path_, written == 0 ? ENOSPC : errno);
      bytes.remove_prefix(static_cast<std::size_t>(written));
    }
  }

  void truncate(std::uint64_t size) override {
    if (despite_signals([&] { return ::ftruncate(file_.get(), static_cast<off_t>(size)); }) < 0) {
      throw_file_error("truncate", path_);
    }
  }

  void sync() override {
    if (despite_signals([&] { return ::fsync(file_.get()); }) < 0) throw_file_error("sync", path_);
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path absolute_;
  Descriptor file_;
  bool locked_ = false;
};

class PosixFiles final : public Files {
 public:
  std::unique_ptr<AppendFile> open(const std::filesystem::path& file) override {
    return std::make_unique<PosixAppendFile>(file);
  }

  std::string read_part(const std::filesystem::path& path, std::uint64_t offset,
                        std::uint64_t size) override {
    const Descriptor file(path, O_RDONLY);
    if (file.get() < 0) throw_file_error("read", path);
    if (offset > 0 && ::lseek(file.get(), static_cast<off_t>(offset), SEEK_SET) < 0) {
      throw_file_error("read", path);
    }
    // Only a hint: a pipe has no size, and a log may be growing.
    const auto known = static_cast<std::uint64_t>(status_of_open_file(file, path).st_size);
    std::string bytes;
    bytes.reserve(std::min(size, known - std::min(known, offset)));
    std::vector<char> chunk(std::min<std::uint64_t>(size, 1U << 18));
    while (bytes.size() < size) {
      const std::size_t wanted = std::min<std::uint64_t>(chunk.size(), size - bytes.size());
      const auto got = despite_signals([&] { return ::read(file.get(), chunk.data(), wanted); });
      if (got < 0) throw_file_error("read", path);
      if (got == 0) break;
      bytes.append(chunk.data(), static_cast<std::size_t>(got));
    }
    return bytes;
  }

  std::vector<std::string> list(const std::filesystem::path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    std::filesystem::directory_iterator entry(folder_or_current(folder), error);
    if (error == std::errc::no_such_file_or_directory) return names;
    for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error) throw_file_error("list", folder, error.value());
    std::ranges::sort(names);
    return names;
  }

  void create_folders(const std::filesystem::path& folder) override {
    std::filesystem::path reached;
    for (const auto& part : folder) {
      reached /= part;
      std::error_code error;
      if (std::filesystem::is_directory(reached, error)) continue;
      std::filesystem::create_directory(reached, error);
      if (error) {
        throw_file_error("create the folder", folder,
                         error == std::errc::file_exists ? ENOTDIR : error.value());
      }
      sync_name(reached);
    }
  }

  void rename(const std::filesystem::path& from, const std::filesystem::path& to) override {
    if (::rename(from.c_str(), to.c_str()) < 0) throw_file_error("write", to);
  }

  void remove(const std::filesystem::path& file) override {
    if (::unlink(file.c_str()) < 0 && errno != ENOENT) throw_file_error("remove", file);
  }

  void sync_name(const std::filesystem::path& file) override {
    const std::filesystem::path path = folder_or_current(file.parent_path());
    const Descriptor folder(path, O_RDONLY | O_DIRECTORY);
    if (folder.get() >= 0 && despite_signals([&] { return ::fsync(folder.get()); }) == 0) return;
    // Some file systems cannot sync a folder, and one may be writable but not readable.
    if (errno != EINVAL && errno != EOPNOTSUPP && errno != EACCES) throw_file_error("sync", path);
  }
};

}  // namespace

Replacement::Replacement(Files& files, std::filesystem::path file)
    : files_(files),
      file_(std::move(file)),
      partial_(file_.native() + std::string(partial_suffix)) {}

AppendFile& Replacement::out() {
  if (!out_) {
    out_ = files_.open(partial_);
    out_->truncate(0);
  }
  return *out_;
}

Replacement::~Replacement() {
  if (is_committed_) return;
  out_.reset();
  try {
    files_.remove(partial_);
  } catch (const Error&) {
    // The error that ended the writing is the one to report.
    return;
  }
}

void Replacement::commit() {
  out().sync();
  out_.reset();
  files_.rename(partial_, file_);
  is_committed_ = true;
  files_.sync_name(file_);
}

MountLocks Files::mount_locks(const std::filesystem::path& folder) {
  std::error_code unknown;
  const auto place = std::filesystem::canonical(folder_or_current(folder), unknown);
  try {
    return find_mount_locks(real_files().read("/proc/self/mountinfo"), place);
  } catch (const Error&) {
    // A sandbox may hide the table, which is no reason to refuse a run.
    return {};
  }
}

bool Files::exists(const std::filesystem::path& file) {
  return std::ranges::binary_search(list(file.parent_path()), file.filename().native());
}

std::string Files::read_at_most(const std::filesystem::path& file, std::uint64_t mebibytes) {
  const std::uint64_t limit = mebibytes << 20U;
  // A pipe has no size, so only reading it shows that it is too large.
  std::error_code no_size;
  if (std::filesystem::file_size(file, no_size) <= limit || no_size) {
    std::string bytes = read_part(file, 0, limit + 1);
    if (bytes.size() <= limit) return bytes;
  }
  throw Error(fmt::format("cannot read {}: it is larger than the limit of {} MiB",
                          printable(file.native()), mebibytes));
}

void Files::replace(const std::filesystem::path& file, std::span<const std::string_view> pieces) {
  Replacement replacement(*this, file);
  for (const std::string_view piece : pieces) replacement.append(piece);
  replacement.commit();
}

void Files::replace(const std::filesystem::path& file, std::string_view content) {
  replace(file, std::array{content});
}

Files& real_files() {
  // Never destroyed, since a static guard may write while the program ends.
  static auto* const files = new PosixFiles;
  return *files;
}

std::string read_text_file(const std::filesystem::path& file) {
  constexpr std::uint64_t most_mebibytes = 64;
  try {
    return to_plain_utf8(real_files().read_at_most(file, most_mebibytes));
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

void sync_name(const std::filesystem::path& file) { real_files().sync_name(file); }

void replace_file(const std::filesystem::path& file, std::string_view content) {
  real_files().replace(file, content);
}

}  // namespace spikeguard
