#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "probes/locator.hpp"
#include "probes/tap.hpp"
#include "spikeguard/monitors.hpp"

namespace spikeguard::probes {

/// A module's path, or "model" for the top one.
std::string monitored_name(const Locator::Module& module);

/// Gathers the activations of one batch, on their devices.
class ActivationMeter : public Observer {
 public:
  explicit ActivationMeter(Locator& locator) : locator_(locator) { locator_.restart(); }

  void add_input(const std::string& name, const at::Tensor& tensor);
  /// Waits for the devices.
  void write(MonitorReport& report) const;

  void before(const Call& call) override;
  void after(const Call& call, std::span<const at::Tensor> outputs) override;
  void scope_entered(std::uint64_t id, const torch::nn::Module* module,
                     std::string_view label) override;
  void scope_left(std::uint64_t id) override;

 private:
  struct Sample {
    std::vector<at::Tensor> norm_sums;
    std::int64_t tokens = 0;
  };
  /// A module in a NamedScope. Its input is the first tensor it reads that it did not make.
  struct Scope {
    std::uint64_t id;
    std::size_t module;
    bool measured = false;
    std::unordered_set<const c10::TensorImpl*> made;
  };
  /// A module's result, and how many extremes there were once it had been measured.
  struct Output {
    std::size_t module = 0;
    const c10::TensorImpl* tensor = nullptr;
    std::size_t extremes = 0;
    bool operator==(const Output&) const = default;
  };

  bool is_data(const at::Tensor& tensor) const;
  std::string name_of(std::size_t module) const;
  void add_output(std::size_t module, const at::Tensor& output, const Call& call);
  void add_extremes(const std::string& name, const at::Tensor& values);

  Locator& locator_;
  std::optional<Locator::Use> use_;
  Output last_output_;
  std::vector<Scope> scopes_;
  std::map<std::size_t, const Locator::Held*> first_parameters_;
  std::map<std::string, Sample> samples_;
  std::vector<std::pair<std::string, at::Tensor>> extremes_;
};

}  // namespace spikeguard::probes
