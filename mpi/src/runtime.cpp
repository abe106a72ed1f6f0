#include "runtime.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <vector>

#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include "spikeguard/errors.hpp"

namespace spikeguard::mpi {
namespace {

struct Runtime {
  std::mutex mutex;
  std::vector<std::shared_ptr<Channel>> channels;
  pid_t process = 0;  // set once MPI is running
};

// Never destroyed: a program may finalize MPI from the destructor of a static object.
Runtime& runtime() {
  static auto* const instance = new Runtime;
  return *instance;
}

bool is_finalized() {
  int finalized = 0;
  check(MPI_Finalized(&finalized), "MPI_Finalized");
  return finalized != 0;
}

// For the places that cannot throw: destructors, and callbacks from C.
template <class Steps>
void warn_on_failure(const Steps& steps) noexcept {
  try {
    steps();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "spikeguard: while leaving MPI: %s\n", error.what());
  }
}

void free_closed_channels() {
  std::erase_if(runtime().channels,
                [](const auto& channel) { return channel->has_left() && channel->try_to_free(); });
}

int close_all_channels(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  warn_on_failure([] {
    flush_output();
    const std::lock_guard lock(runtime().mutex);
    for (const auto& channel : runtime().channels) channel->leave();
    for (const Pacer pacer; !runtime().channels.empty(); pacer.pause()) free_closed_channels();
  });
  return MPI_SUCCESS;
}

// At exit and not in a destructor, so that an exception is caught and printed before this waits
// for the other ranks, and so that a later communicator still finds MPI running.
void finalize_at_exit() {
  warn_on_failure([] {
    const bool is_forked_child = ::getpid() != runtime().process;
    if (!is_forked_child && !is_finalized()) check(MPI_Finalize(), "MPI_Finalize");
  });
}

void join_or_start_mpi() {
  if (is_finalized()) throw Error("MPI has been finalized, and cannot be started again");
  if (runtime().process != 0) return;
  int started = 0;
  check(MPI_Initialized(&started), "MPI_Initialized");
  if (started == 0) {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
    if (std::atexit(finalize_at_exit) != 0) throw Error("cannot arrange to finalize MPI at exit");
  }
  runtime().process = ::getpid();
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  int key = MPI_KEYVAL_INVALID;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, close_all_channels, &key, nullptr),
        "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
}

}  // namespace

std::shared_ptr<Channel> open_channel(MPI_Comm original, std::optional<Seconds> deadline) {
  std::unique_lock lock(runtime().mutex);
  join_or_start_mpi();
  free_closed_channels();
  lock.unlock();
  auto channel = std::make_shared<Channel>(original, deadline);
  lock.lock();
  return runtime().channels.emplace_back(std::move(channel));
}

void close_channel(Channel& channel) noexcept {
  warn_on_failure([&] {
    const std::lock_guard lock(runtime().mutex);
    if (::getpid() == runtime().process) channel.leave();
  });
}

#if defined(OMPI_HAVE_MPI_EXT_CUDA) && OMPI_HAVE_MPI_EXT_CUDA
bool reads_cuda_memory() { return MPIX_Query_cuda_support() == 1; }
#else
bool reads_cuda_memory() { return false; }
#endif

}  // namespace spikeguard::mpi
