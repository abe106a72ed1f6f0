#include "spikeguard/mpi.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <sstream>

#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include "channel.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

using WaitFor = mpi::Channel::WaitFor;

// MPI counts in `int`, and a reduction allocates as much again as it is given.
constexpr std::size_t piece_bytes = std::size_t{16} << 20;
constexpr std::size_t small_message_bytes = std::size_t{16} << 10;

template <class Element, class Action>
void for_each_piece(std::span<Element> all, const Action& action) {
  constexpr std::size_t length = piece_bytes / sizeof(Element);
  for (std::size_t at = 0; at < all.size(); at += length) {
    action(all.data() + at, static_cast<int>(std::min(length, all.size() - at)));
  }
}

std::optional<mpi::Seconds> checked_deadline(const MpiOptions& options) {
  if (!options.deadline || options.deadline->count() > 0) return options.deadline;
  std::ostringstream message;
  message << "deadline is " << options.deadline->count() << " s, but must be above 0 or not set";
  throw InputError(message.str());
}

#if defined(OMPI_HAVE_MPI_EXT_CUDA) && OMPI_HAVE_MPI_EXT_CUDA
bool reads_cuda_memory() { return MPIX_Query_cuda_support() == 1; }
#else
bool reads_cuda_memory() { return false; }
#endif

}  // namespace

struct MpiCommunicator::Impl {
  Impl(MPI_Comm original, const MpiOptions& options)
      : channel(mpi::open_channel(original, checked_deadline(options))) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { mpi::close_channel(*channel); }

  void await_all_ranks() const { channel->run(WaitFor::ranks, "MPI_Ibarrier", MPI_Ibarrier); }

  template <class Number>
  void sum(std::span<Number> values, MPI_Datatype type) const {
    if (channel->size() == 1) return;
    // Sleep through the wait for a late rank, then stay awake for the transfer.
    const bool is_large = values.size_bytes() > small_message_bytes;
    if (is_large || values.empty()) await_all_ranks();
    for_each_piece(values, [&](Number* piece, int count) {
      channel->run(is_large ? WaitFor::transfer : WaitFor::ranks, "MPI_Iallreduce", MPI_Iallreduce,
                   MPI_IN_PLACE, piece, count, type, MPI_SUM);
    });
  }

  std::vector<std::uint64_t> share_lengths(std::uint64_t own) const {
    std::vector<std::uint64_t> lengths(channel->size());
    channel->run(WaitFor::ranks, "MPI_Iallgather", MPI_Iallgather, &own, 1, MPI_UINT64_T,
                 lengths.data(), 1, MPI_UINT64_T);
    return lengths;
  }

  void broadcast(std::span<char> bytes, int root) const {
    for_each_piece(bytes, [&](char* piece, int count) {
      channel->run(WaitFor::transfer, "MPI_Ibcast", MPI_Ibcast, piece, count, MPI_BYTE, root);
    });
  }

  void send(std::span<const char> bytes, int receiver) const {
    for_each_piece(bytes, [&](const char* piece, int count) {
      channel->run(WaitFor::transfer, "MPI_Isend", MPI_Isend, piece, count, MPI_BYTE, receiver,
                   mpi::payload_tag);
    });
  }

  std::string receive(std::size_t length, int sender) const {
    std::string bytes(length, '\0');
    for_each_piece(std::span(bytes), [&](char* piece, int count) {
      channel->run(WaitFor::transfer, "MPI_Irecv", MPI_Irecv, piece, count, MPI_BYTE, sender,
                   mpi::payload_tag);
    });
    return bytes;
  }

  std::vector<std::string> all_gather_at_once(std::span<const char> bytes,
                                              const std::vector<std::uint64_t>& lengths) const {
    const std::vector<int> counts(lengths.begin(), lengths.end());
    std::vector<int> starts(counts.size());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    std::string joined(starts.back() + counts.back(), '\0');
    channel->run(WaitFor::transfer, "MPI_Iallgatherv", MPI_Iallgatherv, bytes.data(),
                 counts[channel->rank()], MPI_BYTE, joined.data(), counts.data(), starts.data(),
                 MPI_BYTE);
    std::vector<std::string> parts(counts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = joined.substr(starts[i], counts[i]);
    return parts;
  }

  std::vector<std::string> all_gather_in_turns(std::string_view bytes,
                                               const std::vector<std::uint64_t>& lengths) const {
    std::vector<std::string> parts(lengths.size());
    parts[channel->rank()] = bytes;
    for (int root = 0; root < channel->size(); ++root) {
      parts[root].resize(lengths[root]);
      broadcast(parts[root], root);
    }
    return parts;
  }

  std::shared_ptr<mpi::Channel> channel;
  std::optional<bool> all_read_cuda_memory;
};

MpiCommunicator::MpiCommunicator(MpiOptions options) : MpiCommunicator(MPI_COMM_WORLD, options) {}

MpiCommunicator::MpiCommunicator(MPI_Comm communicator, MpiOptions options)
    : impl_(std::make_unique<Impl>(communicator, options)) {}

MpiCommunicator::~MpiCommunicator() = default;

int MpiCommunicator::rank() const { return impl_->channel->rank(); }
int MpiCommunicator::size() const { return impl_->channel->size(); }
int MpiCommunicator::local_rank() const { return impl_->channel->local_rank(); }

void MpiCommunicator::sum(std::span<double> values) {
  impl_->channel->collective("sum", [&] { impl_->sum(values, MPI_DOUBLE); });
}

void MpiCommunicator::sum_floats(std::span<float> values) {
  impl_->channel->collective("sum_floats", [&] { impl_->sum(values, MPI_FLOAT); });
}

bool MpiCommunicator::sum_cuda_floats(std::span<float> values) {
  impl_->channel->collective("sum_cuda_floats", [&] {
    if (!impl_->all_read_cuda_memory) {
      double able = reads_cuda_memory() ? 1 : 0;
      impl_->sum(std::span(&able, 1), MPI_DOUBLE);
      impl_->all_read_cuda_memory = able == size();
    }
    if (!*impl_->all_read_cuda_memory) return;
    // Open MPI's non-blocking reductions add on the CPU, and crash on device memory.
    impl_->await_all_ranks();
    for_each_piece(values, [&](float* piece, int count) {
      mpi::check(
          MPI_Allreduce(MPI_IN_PLACE, piece, count, MPI_FLOAT, MPI_SUM, impl_->channel->handle()),
          "MPI_Allreduce");
    });
  });
  return *impl_->all_read_cuda_memory;
}

std::vector<std::string> MpiCommunicator::all_gather(std::string_view bytes) {
  std::vector<std::string> parts;
  impl_->channel->collective("all_gather", [&] {
    const auto lengths = impl_->share_lengths(bytes.size());
    parts = std::reduce(lengths.begin(), lengths.end()) <= piece_bytes
                ? impl_->all_gather_at_once(bytes, lengths)
                : impl_->all_gather_in_turns(bytes, lengths);
  });
  return parts;
}

std::string MpiCommunicator::broadcast(std::string bytes) {
  impl_->channel->collective("broadcast", [&] {
    bytes.resize(impl_->share_lengths(bytes.size()).front());
    impl_->broadcast(bytes, 0);
  });
  return bytes;
}

std::vector<std::string> MpiCommunicator::gather(std::string_view bytes) {
  std::vector<std::string> parts;
  impl_->channel->collective("gather", [&] {
    const auto lengths = impl_->share_lengths(bytes.size());
    if (rank() != 0) return impl_->send(bytes, 0);
    parts.emplace_back(bytes);
    for (int sender = 1; sender < size(); ++sender) {
      parts.push_back(impl_->receive(lengths[sender], sender));
    }
  });
  return parts;
}

std::string MpiCommunicator::scatter(const std::vector<std::string>& parts) {
  const auto lengths = detail::share_part_lengths(*this, parts);
  std::string own;
  impl_->channel->collective("scatter", [&] {
    impl_->await_all_ranks();
    own = rank() == 0 ? parts.front() : impl_->receive(lengths[rank()], 0);
    if (rank() != 0) return;
    for (int receiver = 1; receiver < size(); ++receiver) impl_->send(parts[receiver], receiver);
  });
  return own;
}

}  // namespace spikeguard
