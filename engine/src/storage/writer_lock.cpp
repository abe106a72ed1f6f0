#include "storage/writer_lock.hpp"

#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <thread>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/run_folder.hpp"
#include "spikeguard/detail/text.hpp"
#include "storage/descriptor.hpp"

namespace spikeguard {
namespace {

// One try clears a stale file away. More are needed only while other writers come and go.
constexpr int most_lock_tries = 8;
constexpr std::string_view lock_suffix = ".lock";

std::string new_lock_signature() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}, since {}\n", ::getpid(), host.data(),
                     std::chrono::system_clock::now().time_since_epoch().count());
}

}  // namespace

InputError locked_by_a_run(const std::filesystem::path& file) {
  return InputError(fmt::format("{} is locked by a run that is still going; stop that run first",
                                printable(file.native())));
}

WriterLock::WriterLock(std::filesystem::path guarded, Files& files)
    : guarded_(std::move(guarded)),
      path_(guarded_.native() + std::string(lock_suffix)),
      files_(files),
      mount_(files.mount_locks(guarded_.parent_path())),
      signature_(new_lock_signature()) {
  if (try_to_take()) return;
  // `lock_state_of` holds a stale lock for a moment, and must not keep a restart out.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  if (!try_to_take()) throw locked_by_a_run(guarded_);
}

WriterLock::~WriterLock() {
  try {
    if (file_ && !file_->was_replaced()) files_.remove(path_);
  } catch (const Error&) {
    // A lock file that stays keeps nobody out.
    return;
  }
}

bool WriterLock::try_to_take() {
  for (int tries = 0; tries < most_lock_tries; ++tries) {
    std::unique_ptr<AppendFile> file = files_.open(path_);
    const Lock lock = file->try_lock();
    if (lock == Lock::held_by_another) return false;
    // Its holder may have removed it between the opening and the locking.
    if (file->was_replaced()) continue;
    if (file->size() > 0) {
      // Its writer is dead, or on a host that this lock does not reach. A new file tells it so.
      files_.remove(path_);
      continue;
    }
    file->append(signature_);
    file->sync();
    is_supported_ = lock == Lock::taken;
    file_ = std::move(file);
    return true;
  }
  return false;
}

// A file with this writer's own signature is a copy, as when the folder was restored.
bool WriterLock::is_anothers() {
  if (!files_.exists(path_)) return false;
  if (files_.open(path_)->try_lock() == Lock::held_by_another) return true;
  return !signature_.starts_with(files_.read(path_));
}

void WriterLock::keep() {
  if (file_ && !file_->was_replaced()) return;
  file_.reset();
  is_taken_over_ = is_taken_over_ || is_anothers() || !try_to_take();
  if (!is_taken_over_) return;
  throw TakenOver(fmt::format(
      "another run has taken over {}, so this one stops and writes no more to that folder; give "
      "each run a folder of its own",
      printable(guarded_.native())));
}

LockState lock_state_of(const std::filesystem::path& folder) {
  const Descriptor file((folder / exclusion_file_name).concat(lock_suffix), O_RDONLY | O_NONBLOCK);
  if (file.get() < 0) return errno == ENOENT ? LockState::free : LockState::unknown;
  if (despite_signals([&] { return ::flock(file.get(), LOCK_SH | LOCK_NB); }) != 0) {
    return errno == EWOULDBLOCK || errno == EACCES ? LockState::held : LockState::unknown;
  }
  ::flock(file.get(), LOCK_UN);
  const bool reaches_all_hosts = real_files().mount_locks(folder).local_option.empty();
  return reaches_all_hosts ? LockState::abandoned : LockState::unknown;
}

std::optional<std::string> WriterLock::warning() const {
  const std::string name = printable(guarded_.native());
  if (!is_supported_) {
    return fmt::format("{} is on a file system without locks, so nothing keeps a second writer out",
                       name);
  }
  if (mount_.local_option.empty()) return std::nullopt;
  return fmt::format(
      "{} is on a file system that is mounted with {}, so its lock keeps no writer on another host "
      "out",
      name, mount_.local_option);
}

}  // namespace spikeguard
