#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "spikeguard/communicator.hpp"
#include "spikeguard/options.hpp"

namespace spikeguard {

bool asks_for_rollback(const GuardOptions& options);

/// Collective. Runs `work` on every rank. If it throws on any, the first such error is thrown on
/// all: as InputError if it was one, else as Error.
void on_every_rank(Communicator& communicator, const std::function<void()>& work);

/// Collective. Runs `work` on rank 0, and returns its result or throws its error on every rank.
std::string on_rank_zero(Communicator& communicator, const std::function<std::string()>& work);

/// Collective. Throws InputError on every rank, naming the first field in which some rank's JSON
/// object differs from rank 0's.
void require_same_options(Communicator& communicator, std::string_view json);

}  // namespace spikeguard
