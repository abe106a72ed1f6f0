#include "loop/random_state.hpp"

#include <mutex>
#include <unordered_set>

#include <ATen/Context.h>

namespace spikeguard {

Generators::Generators(const NamedTensors& parameters) {
  generators_["cpu"] = at::globalContext().defaultGenerator(at::kCPU);
  std::unordered_set<at::Device> devices;
  for (const auto& [name, parameter] : parameters) {
    const at::Device device = parameter.device();
    if (device.is_cpu() || !devices.insert(device).second) continue;
    // Not by index, since a resumed rank may be given another device.
    generators_[c10::DeviceTypeName(device.type(), true) + std::to_string(devices.size() - 1)] =
        at::globalContext().defaultGenerator(device);
  }
}

RandomState Generators::state() {
  RandomState state;
  for (auto& [name, generator] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    state[name] = generator.get_state();
  }
  return state;
}

void Generators::restore(const RandomState& state) {
  for (auto& [name, generator] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    if (const auto found = state.find(name); found != state.end()) {
      generator.set_state(found->second);
    }
  }
}

void Generators::seed(std::uint64_t seed) {
  for (auto& [name, generator] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

}  // namespace spikeguard
