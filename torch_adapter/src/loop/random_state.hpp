#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <ATen/core/Generator.h>

#include "loop/torch_gradients.hpp"

namespace spikeguard {

/// By generator: "cpu", then such as "cuda0" for the first device that the model is on.
using RandomState = std::map<std::string, at::Tensor>;

/// LibTorch's default generators, of the host and of the devices that hold the parameters.
class Generators {
 public:
  explicit Generators(const NamedTensors& parameters);

  RandomState state();
  /// Leaves alone a generator that the state does not name.
  void restore(const RandomState& state);
  void seed(std::uint64_t seed);

 private:
  std::map<std::string, at::Generator> generators_;
};

}  // namespace spikeguard
