#pragma once

#include <cerrno>
#include <filesystem>

namespace spikeguard {

/// Repeats a system call for as long as a signal interrupts it.
template <class Call>
auto despite_signals(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// An open file descriptor that neither `exec` nor `fork` hands on.
///
/// An flock belongs to every process that shares the descriptor, so a forked data-loader worker
/// would keep a killed run's file locked. An fcntl lock would not, but the process loses it when
/// any code, the user's too, opens and closes the same file. So a forked child closes its copy.
class Descriptor {
 public:
  /// On failure `get` is negative and errno says why.
  Descriptor(const std::filesystem::path& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_ = -1;
};

}  // namespace spikeguard
