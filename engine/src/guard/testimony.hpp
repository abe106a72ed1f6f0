#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "guard/ballot.hpp"
#include "spikeguard/communicator.hpp"
#include "spikeguard/detector.hpp"

namespace spikeguard {

/// A rank's own value that is an event, or is not finite and was let pass.
struct Flag {
  std::size_t signal = 0;
  double value = 0;
  Judgement judgement;
  std::optional<int> micro_batch;
};

/// What one rank tells the others when the ballot shows that something is up.
struct Testimony {
  int rank = 0;
  std::string host;
  Call call = Call::check;
  std::int64_t batch = 0;
  bool wants_stop = false;
  std::string failure;

  std::vector<Flag> flags;
  std::string origin;
  /// The first parameter with a non-finite gradient, and the first with a non-finite value.
  std::string non_finite_gradient;
  std::optional<std::string> non_finite_weight;
  /// The parameters that hold most of this rank's gradient norm, and that norm.
  std::string largest_gradients;
  double gradient_norm = 0;
};

/// Collective. The testimonies of the ranks that give one, in rank order, with rank and host set.
std::vector<Testimony> gather_testimonies(Communicator& communicator,
                                          const std::optional<Testimony>& mine);

}  // namespace spikeguard
