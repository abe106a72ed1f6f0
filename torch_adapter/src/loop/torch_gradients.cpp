#include "loop/torch_gradients.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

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
    named.emplace_back(c10::str(outside_the_model, named.size() - in_model), parameter);
  });
  return named;
}

std::unordered_set<const void*> optimized_parameters(const Optimizers& optimizers) {
  std::unordered_set<const void*> optimized;
  for_each_optimized(optimizers,
                     [&](const at::Tensor& each) { optimized.insert(each.unsafeGetTensorImpl()); });
  return optimized;
}

std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> parameters) {
  std::vector<at::Tensor> gradients;
  gradients.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  return gradients;
}

TorchGradients::TorchGradients(const torch::nn::Module& model, Optimizers optimizers,
                               Communicator& communicator,
                               std::function<Placement(const std::string&)> placement,
                               std::function<bool()> are_all_as_before)
    : model_(model),
      optimizers_(std::move(optimizers)),
      placement_(std::move(placement)),
      averaging_(communicator),
      are_all_as_before_(std::move(are_all_as_before)) {}

Placement TorchGradients::placement_of(const std::string& name) const {
  return placement_ ? placement_(name) : Placement::local;
}

void TorchGradients::refresh() {
  std::vector<const void*> present;
  present.reserve(listed_.size());
  for_each_optimized(
      optimizers_, [&](const at::Tensor& each) { present.push_back(each.unsafeGetTensorImpl()); });
  if (present == listed_) return;
  const std::unordered_set<const void*> optimized = optimized_parameters(optimizers_);
  groups_ = {};
  for (auto& [name, parameter] : named_parameters(model_, optimizers_)) {
    if (!optimized.contains(parameter.unsafeGetTensorImpl())) continue;
    Group& group = groups_.at(static_cast<std::size_t>(placement_of(name)));
    group.names.push_back(std::move(name));
    group.parameters.push_back(std::move(parameter));
  }
  listed_ = std::move(present);
}

const TorchGradients::Group& TorchGradients::group(Placement placement) const {
  return groups_.at(static_cast<std::size_t>(placement));
}

bool TorchGradients::has(Placement placement) const { return !group(placement).names.empty(); }

std::span<const double> TorchGradients::fetch(std::span<const at::Tensor> scalars, bool scan_too) {
  scanned_ahead_ = {};
  if (!scan_too) {
    scanner_.scan({}, scalars);
    return scanner_.scalars();
  }
  std::vector<at::Tensor> all;
  for (const Group& each : groups_) {
    for (const at::Tensor& parameter : each.parameters) all.push_back(parameter.grad());
  }
  const ScanResult result = scanner_.scan(all, scalars);
  std::span norms = scanner_.norms();
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    const std::size_t count = groups_[i].parameters.size();
    if (count == all.size()) {
      scanned_ahead_[i] = result;
    } else if (result.non_finite == 0) {
      ScanResult& part = scanned_ahead_[i].emplace();
      for (const double norm : norms.first(count)) part.norm = std::hypot(part.norm, norm);
    }
    norms = norms.subspan(count);
  }
  return scanner_.scalars();
}

ScanResult TorchGradients::scan(Placement placement) {
  auto& ahead = scanned_ahead_.at(static_cast<std::size_t>(placement));
  if (const auto known = std::exchange(ahead, std::nullopt)) return *known;
  return scanner_.scan(gradients_of(group(placement).parameters));
}

at::Tensor TorchGradients::any_gradient() const {
  for (const Group& each : groups_) {
    for (const at::Tensor& parameter : each.parameters) {
      if (parameter.grad().defined()) return parameter.grad();
    }
  }
  return {};
}

bool TorchGradients::is_on_a_device() const {
  return std::ranges::any_of(groups_, [](const Group& each) {
    return !each.parameters.empty() && !each.parameters.front().is_cpu();
  });
}

bool TorchGradients::are_as_before() const {
  return averaging_.is_as_before(group(Placement::local).parameters);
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

void TorchGradients::zero_non_finite(Placement placement) {
  scanned_ahead_ = {};
  scanner_.zero_non_finite(gradients_of(group(placement).parameters));
}

void TorchGradients::scale(Placement placement, double factor) {
  scanned_ahead_ = {};
  scanner_.scale(gradients_of(group(placement).parameters), factor);
}

void TorchGradients::scale_all(double factor) {
  for (const Placement placement : placements) scale(placement, factor);
}

void TorchGradients::average() {
  scanned_ahead_ = {};
  averaging_.average(group(Placement::local).parameters, are_all_as_before_());
}

}  // namespace spikeguard
