#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "gradients/tensor_scanner.hpp"
#include "loop/averaging.hpp"
#include "spikeguard/torch_guard.hpp"

namespace spikeguard {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Begins the name of a parameter that only an optimizer holds.
inline constexpr std::string_view outside_the_model = "outside_the_model.";

/// The model's parameters, then those that only an optimizer holds. A tied one is there once.
NamedTensors named_parameters(const torch::nn::Module& model, const Optimizers& optimizers);
/// The `unsafeGetTensorImpl` of each parameter that an optimizer holds.
std::unordered_set<const void*> optimized_parameters(const Optimizers& optimizers);

/// The gradients of the optimizers' parameters, as the engine sees them.
class TorchGradients final : public Gradients {
 public:
  /// `are_all_as_before` says whether all ranks have claimed `are_as_before` in the last check.
  TorchGradients(const torch::nn::Module& model, Optimizers optimizers, Communicator& communicator,
                 std::function<Placement(const std::string&)> placement,
                 std::function<bool()> are_all_as_before);

  /// Takes in parameters that an optimizer has gained since the last call.
  void refresh();
  Placement placement_of(const std::string& name) const;
  /// Returns the values of `scalars`. With `scan_too`, the scans that the guard will ask for
  /// are made now, so that all share one wait for the device.
  std::span<const double> fetch(std::span<const at::Tensor> scalars, bool scan_too);
  void scale_all(double factor);
  /// Undefined if no parameter has one.
  at::Tensor any_gradient() const;
  bool is_on_a_device() const;
  /// Whether the same parameters have gradients as at the last `average`.
  bool are_as_before() const;
  const TensorScanner& scanner() const { return scanner_; }

  bool has(Placement placement) const override;
  ScanResult scan(Placement placement) override;
  std::string name(Placement placement, std::size_t tensor) const override;
  std::vector<std::pair<std::string, double>> norms() override;
  /// A guarded run asks its adapter instead, for all of the state.
  std::optional<std::string> non_finite_weight() override { return std::nullopt; }
  void zero_non_finite(Placement placement) override;
  void scale(Placement placement, double factor) override;
  void average() override;

 private:
  struct Group {
    std::vector<std::string> names;
    std::vector<at::Tensor> parameters;
  };

  const Group& group(Placement placement) const;

  const torch::nn::Module& model_;
  Optimizers optimizers_;
  std::function<Placement(const std::string&)> placement_;
  std::array<Group, 3> groups_;
  std::vector<const void*> listed_;
  TensorScanner scanner_;
  std::array<std::optional<ScanResult>, 3> scanned_ahead_;
  Averaging averaging_;
  std::function<bool()> are_all_as_before_;
};

/// Undefined where a parameter has none.
std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> parameters);

}  // namespace spikeguard
