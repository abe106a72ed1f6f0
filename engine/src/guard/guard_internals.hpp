#pragma once

#include <memory>

#include "spikeguard/guard.hpp"
#include "storage/files.hpp"

namespace spikeguard {

/// What the engine's other parts and its tests may do with a Guard.
struct GuardInternals {
  static std::unique_ptr<Guard> make(Communicator& communicator, GuardOptions options,
                                     Files& files);
  /// Has the next check scan the weights.
  static void doubt_weights(Guard& guard);
  /// Drops what was observed of a batch that will get no verdict.
  static void forget_batch(Guard& guard);
};

}  // namespace spikeguard
