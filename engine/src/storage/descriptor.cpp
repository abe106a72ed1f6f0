#include "storage/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <utility>
#include <vector>

namespace spikeguard {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::vector<int*> numbers;
};

OpenDescriptors& open_descriptors() {
  // Never destroyed, since a static object may close its files after this one's turn.
  static auto* const all = new OpenDescriptors;
  return *all;
}

void close_descriptors_in_child() {
  for (int* number : open_descriptors().numbers) ::close(std::exchange(*number, -1));
  open_descriptors().mutex.unlock();
}

}  // namespace

Descriptor::Descriptor(const std::filesystem::path& path, int flags) {
  OpenDescriptors& all = open_descriptors();
  [[maybe_unused]] static const int watching_forks =
      ::pthread_atfork([] { open_descriptors().mutex.lock(); },
                       [] { open_descriptors().mutex.unlock(); }, close_descriptors_in_child);
  const std::lock_guard no_fork(all.mutex);
  all.numbers.push_back(&number_);
  number_ = despite_signals([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); });
}

Descriptor::~Descriptor() {
  const std::lock_guard no_fork(open_descriptors().mutex);
  std::erase(open_descriptors().numbers, &number_);
  if (number_ >= 0) ::close(number_);
}

}  // namespace spikeguard
