#pragma once

#include <memory>
#include <optional>

#include <mpi.h>

#include "channel.hpp"

namespace spikeguard::mpi {

/// A new channel, starting MPI if nobody has. Collective. The channel is kept until its farewells
/// have been exchanged, and MPI_Finalize makes it leave, whoever calls that.
std::shared_ptr<Channel> open_channel(MPI_Comm original, std::optional<Seconds> deadline);

/// Makes the channel leave. Safe after MPI_Finalize.
void close_channel(Channel& channel) noexcept;

/// Whether this process's MPI can read CUDA memory.
bool reads_cuda_memory();

}  // namespace spikeguard::mpi
