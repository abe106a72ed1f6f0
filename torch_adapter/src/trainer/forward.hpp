#pragma once

#include <cstdint>
#include <optional>

#include "loop/torch_gradients.hpp"
#include "spikeguard/trainer.hpp"

namespace spikeguard {

/// What a seed is drawn for, so that no two uses share random numbers.
enum class SeedUse : std::uint8_t { epoch, draw, pass, validation };

std::uint64_t derive_seed(std::int64_t seed, SeedUse use, std::int64_t index, int rank);

/// Calls the user's loss function, the same way in training, validation and reproduction.
class Forward {
 public:
  Forward(const LossFunction& loss, const NamedTensors& parameters, bool bf16);

  /// The weight of the result is set. `probe` may be null.
  Loss operator()(MicroBatch batch, DetectAnomaly* probe) const;

 private:
  const LossFunction& loss_;
  at::Device device_;
  bool bf16_;
};

/// The backward pass of one of `count` micro-batches, unless it has nothing to learn from.
void backward(const Loss& loss, std::size_t count);

}  // namespace spikeguard
