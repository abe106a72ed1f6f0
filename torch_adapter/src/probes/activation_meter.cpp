#include "probes/activation_meter.hpp"

#include <algorithm>
#include <cmath>

#include "probes/values.hpp"

namespace spikeguard::probes {

std::string monitored_name(const Locator::Module& module) {
  return module.path.empty() ? "model" : module.path;
}

void ActivationMeter::add_input(const std::string& name, const at::Tensor& tensor) {
  const auto values = floating_values(tensor);
  if (!values.defined()) return;
  const auto norms = row_norms(values);
  auto& sample = samples_[name];
  sample.norm_sums.push_back(norms.sum());
  sample.tokens += norms.numel();
  add_extremes(name, values);
}

void ActivationMeter::write(MonitorReport& report) const {
  for (const auto& [name, sample] : samples_) {
    double sum = 0;
    for (const auto& part : sample.norm_sums) sum += part.item<double>();
    report.values.emplace_back("act/" + name, sum / static_cast<double>(sample.tokens));
  }
  double largest = 0;
  for (const auto& [name, extreme] : extremes_) {
    const double value = std::abs(extreme.item<double>());
    if (std::isnan(value) || value > largest) largest = value;
    // The first to reach it is the module that made it; later ones only receive it.
    if (std::isfinite(value) && (!report.peak || value > report.peak->value)) {
      report.peak = {value, name};
    }
  }
  if (!extremes_.empty()) report.values.emplace_back("act_max", largest);
}

void ActivationMeter::before(const Call& call) {
  use_ = locator_.enter(call);
  const auto input = std::ranges::find_if(call.inputs, [&](const auto& t) { return is_data(t); });
  for (auto& scope : scopes_) {
    if (scope.measured) continue;
    const auto given = std::ranges::find_if(call.inputs, [&](const at::Tensor& tensor) {
      return is_data(tensor) && !scope.made.contains(tensor.unsafeGetTensorImpl());
    });
    scope.measured = given != call.inputs.end();
    if (scope.measured) add_input(name_of(scope.module), *given);
  }
  if (!use_ || input == call.inputs.end()) return;
  if (std::ranges::count(scopes_, use_->module, &Scope::module) > 0) return;
  // Each call of a module uses its first parameter once, however many operators follow.
  const auto* first = first_parameters_.try_emplace(use_->module, use_->parameter).first->second;
  if (first == use_->parameter) add_input(name_of(use_->module), *input);
}

void ActivationMeter::after(const Call& call, std::span<const at::Tensor> outputs) {
  locator_.leave(call, outputs);
  for (auto& scope : scopes_) {
    if (scope.measured) continue;
    for (const auto& output : outputs) scope.made.insert(output.unsafeGetTensorImpl());
  }
  if (use_ && !call.traits.allocates && !outputs.empty() && is_data(outputs.front())) {
    add_output(use_->module, outputs.front(), call);
  }
}

void ActivationMeter::scope_entered(std::uint64_t id, const torch::nn::Module* module,
                                    std::string_view label) {
  const auto index = label.empty() ? locator_.index_of(module) : std::nullopt;
  if (index) scopes_.push_back({id, *index});
}

void ActivationMeter::scope_left(std::uint64_t id) {
  std::erase_if(scopes_, [id](const Scope& scope) { return scope.id == id; });
}

bool ActivationMeter::is_data(const at::Tensor& tensor) const {
  return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex()) &&
         !locator_.source_of(tensor);
}

std::string ActivationMeter::name_of(std::size_t module) const {
  return monitored_name(locator_.modules()[module]);
}

void ActivationMeter::add_output(std::size_t module, const at::Tensor& output, const Call& call) {
  const auto values = floating_values(output);
  if (!values.defined()) return;
  // A product to which the bias is then added in place never left the module.
  const Output current{module, output.unsafeGetTensorImpl(), extremes_.size()};
  if (call.traits.in_place && last_output_ == current) extremes_.resize(extremes_.size() - 2);
  add_extremes(name_of(module), values);
  last_output_ = {module, current.tensor, extremes_.size()};
}

void ActivationMeter::add_extremes(const std::string& name, const at::Tensor& values) {
  if (!values.defined()) return;
  auto [lowest, highest] = values.aminmax();
  extremes_.emplace_back(name, std::move(lowest));
  extremes_.emplace_back(name, std::move(highest));
}

}  // namespace spikeguard::probes
