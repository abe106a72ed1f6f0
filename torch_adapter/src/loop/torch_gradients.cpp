#include "loop/torch_gradients.hpp"

#include <algorithm>
#include <unordered_set>

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "loop/averaging.hpp"

namespace spikeguard {
namespace {

constexpr std::array placements{Placement::local, Placement::replicated, Placement::sharded};

template <class Visit>
void for_each_optimized(const Optimizers& optimizers, Visit visit) {
  for (const torch::optim::Optimizer* optimizer : optimizers.list) {
    for (const auto& group : optimizer->param_groups()) {
      for (const at::Tensor& parameter : group.params()) visit(parameter);
    }
  }
}

}  // namespace

NamedTensors named_parameters(const torch::nn::Module& model, const Optimizers& optimizers) {
  NamedTensors named;
  std::unordered_set<const void*> seen;
  for (const auto& item : model.named_parameters()) {
    if (seen.insert(item->unsafeGetTensorImpl()).second) named.emplace_back(item.pair());
  }
  const std::size_t in_model = named.size();
  for_each_optimized(optimizers, [&](const at::Tensor& parameter) {
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) return;
    named.emplace_back("outside_the_model." + std::to_string(named.size() - in_model), parameter);
  });
  return named;
}

std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> parameters) {
  std::vector<at::Tensor> gradients;
  gradients.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  return gradients;
}

TorchGradients::TorchGradients(const torch::nn::Module& model, Optimizers optimizers,
                               Communicator& communicator,
                               std::function<Placement(const std::string&)> placement)
    : model_(model),
      optimizers_(std::move(optimizers)),
      communicator_(communicator),
      placement_(std::move(placement)) {}

Placement TorchGradients::placement_of(const std::string& name) const {
  return placement_ ? placement_(name) : Placement::local;
}

void TorchGradients::refresh() {
  std::size_t count = 0;
  for_each_optimized(optimizers_, [&](const at::Tensor&) { ++count; });
  if (count == listed_) return;
  std::unordered_set<const void*> optimized;
  for_each_optimized(optimizers_,
                     [&](const at::Tensor& each) { optimized.insert(each.unsafeGetTensorImpl()); });
  groups_ = {};
  for (auto& [name, parameter] : named_parameters(model_, optimizers_)) {
    if (!optimized.contains(parameter.unsafeGetTensorImpl())) continue;
    Group& group = groups_.at(static_cast<std::size_t>(placement_of(name)));
    group.names.push_back(std::move(name));
    group.parameters.push_back(std::move(parameter));
  }
  listed_ = count;
}

const TorchGradients::Group& TorchGradients::group(Placement placement) const {
  return groups_.at(static_cast<std::size_t>(placement));
}

bool TorchGradients::has(Placement placement) const { return !group(placement).names.empty(); }

std::span<const double> TorchGradients::fetch(std::span<const at::Tensor> scalars, bool scan_too) {
  scanned_ahead_.reset();
  const auto* first = std::ranges::find_if(placements, [&](Placement each) { return has(each); });
  if (scan_too && first != placements.end()) {
    scanned_ahead_ = {*first, scanner_.scan(gradients_of(group(*first).parameters), scalars)};
  } else {
    scanner_.scan({}, scalars);
  }
  return scanner_.scalars();
}

ScanResult TorchGradients::scan(Placement placement) {
  const auto ahead = std::exchange(scanned_ahead_, std::nullopt);
  if (ahead && ahead->first == placement) return ahead->second;
  return scanner_.scan(gradients_of(group(placement).parameters));
}

std::string TorchGradients::name(Placement placement, std::size_t tensor) const {
  return group(placement).names.at(tensor);
}

std::vector<std::pair<std::string, double>> TorchGradients::norms() {
  std::vector<std::pair<std::string, double>> norms;
  for (const Group& each : groups_) {
    scanner_.scan(gradients_of(each.parameters));
    for (std::size_t i = 0; i < each.names.size(); ++i) {
      norms.emplace_back(each.names[i], scanner_.norms()[i]);
    }
  }
  return norms;
}

std::optional<std::string> TorchGradients::non_finite_weight() {
  for (const Group& each : groups_) {
    if (const auto first = scanner_.scan(each.parameters).first_non_finite) {
      return each.names[*first];
    }
  }
  return std::nullopt;
}

void TorchGradients::zero_non_finite(Placement placement) {
  scanner_.zero_non_finite(gradients_of(group(placement).parameters));
}

void TorchGradients::scale(Placement placement, double factor) {
  scanner_.scale(gradients_of(group(placement).parameters), factor);
}

void TorchGradients::scale_all(double factor) {
  for (const Placement placement : placements) scale(placement, factor);
}

void TorchGradients::average() {
  average_in_buckets(group(Placement::local).parameters, communicator_, bucket_);
}

void TorchGradients::clear() {
  for (torch::optim::Optimizer* optimizer : optimizers_.list) optimizer->zero_grad();
}

}  // namespace spikeguard
