#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "loop/torch_batch.hpp"

namespace spikeguard {

/// What a seed is drawn for, so that no two uses share random numbers.
enum class SeedUse : std::uint8_t { epoch, draw, pass, validation };

std::uint64_t derive_seed(std::int64_t seed, SeedUse use, std::int64_t index, int rank);
/// Seeds the generators for one use on this rank.
void seed_for(GuardedModel& model, SeedUse use, std::int64_t index);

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

/// Collective. The weighted means over all ranks, as "val_loss" and "val_" before each signal's
/// name. Ranks may have different amounts of data.
std::map<std::string, double> run_validation(GuardedModel& model, const Forward& forward,
                                             DataSource& source, std::optional<std::int64_t> most);

}  // namespace spikeguard
