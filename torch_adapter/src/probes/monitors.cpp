#include "spikeguard/monitors.hpp"

#include <limits>
#include <sstream>

#include "gradients/tensor_scanner.hpp"
#include "probes/activation_meter.hpp"
#include "probes/values.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {

class Monitors::Impl {
 public:
  Impl(const torch::nn::Module& model, const MonitorOptions& options)
      : options(options), locator(model) {}

  bool measures_norm(const probes::Locator::Held& held) const {
    return (held.is_buffer ? options.buffers : options.parameter_norms) &&
           (held.tensor.is_floating_point() || held.tensor.is_complex());
  }

  void add_norms(MonitorReport& report) const {
    for (const auto& held : locator.held()) {
      const auto values = measures_norm(held) ? probes::floating_values(held.tensor) : at::Tensor();
      if (!values.defined()) continue;
      report.values.emplace_back("norm/" + held.name,
                                 probes::row_norms(values).mean().item<double>());
    }
  }

  void add_gradient_norms(MonitorReport& report) {
    const auto first = report.values.size();
    std::vector<at::Tensor> gradients;
    for (const auto& held : locator.held()) {
      if (held.is_buffer || !held.tensor.grad().defined()) continue;
      gradients.push_back(held.tensor.grad());
      report.values.emplace_back("grad/" + held.name, 0);
    }
    const bool all_finite = scanner.scan(gradients).non_finite == 0;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      // The scan's norms are those of the finite elements.
      const auto census = all_finite ? probes::Census() : probes::take_census(gradients[i]);
      double& norm = report.values[first + i].second;
      norm = census.clean() ? scanner.norms()[i] : std::numeric_limits<double>::infinity();
      if (census.nans > 0) norm = std::numeric_limits<double>::quiet_NaN();
    }
  }

  MonitorOptions options;
  probes::Locator locator;
  TensorScanner scanner;
  std::shared_ptr<probes::ActivationMeter> meter;
  std::optional<probes::Tap> tap;
  bool watching = false;
  std::optional<ActivationPeak> largest;
};

Monitors::Watch::Watch(Monitors& monitors) : monitors_(monitors) {
  auto& impl = *monitors_.impl_;
  if (impl.watching) throw Error("these monitors are being watched already");
  if (impl.options.activations) {
    impl.meter = std::make_shared<probes::ActivationMeter>(impl.locator);
    impl.tap.emplace(impl.meter);
  }
  impl.watching = true;
}

Monitors::Watch::~Watch() {
  monitors_.impl_->tap.reset();
  monitors_.impl_->watching = false;
}

Monitors::Monitors(const torch::nn::Module& model, MonitorOptions options) {
  if (options.every < 0) {
    throw InputError("monitors.every is " + std::to_string(options.every) +
                     ", but must be 0 or more");
  }
  if (!(options.warn_above > 0)) {
    throw InputError("monitors.warn_above is " + std::to_string(options.warn_above) +
                     ", but must be above 0");
  }
  impl_ = std::make_unique<Impl>(model, options);
}

Monitors::~Monitors() = default;

bool Monitors::due(std::int64_t step) const {
  return impl_->options.every > 0 && step % impl_->options.every == 0;
}

std::vector<std::string> Monitors::names() const {
  std::vector<std::string> names;
  if (impl_->options.activations) {
    for (const auto& module : impl_->locator.modules()) {
      names.push_back("act/" + probes::monitored_name(module));
    }
    names.emplace_back("act_max");
  }
  for (const auto& held : impl_->locator.held()) {
    if (impl_->measures_norm(held)) names.push_back("norm/" + held.name);
    if (impl_->options.gradient_norms && !held.is_buffer) names.push_back("grad/" + held.name);
  }
  return names;
}

void Monitors::add(std::string_view name, const c10::IValue& value) {
  if (!impl_->tap) return;
  const probes::Unobserved unobserved;
  probes::for_each_tensor(value, std::string(name), [&](const auto& tensor, const auto& key) {
    impl_->meter->add_input(key, tensor);
  });
}

MonitorReport Monitors::report() {
  const probes::Unobserved unobserved;
  MonitorReport report;
  if (impl_->meter) impl_->meter->write(report);
  impl_->add_norms(report);
  if (impl_->options.gradient_norms) impl_->add_gradient_norms(report);
  if (!report.peak) return report;

  if (!impl_->largest || report.peak->value > impl_->largest->value) impl_->largest = report.peak;
  if (report.peak->value > impl_->options.warn_above) {
    std::ostringstream text;
    text << "an activation of `" << printable(report.peak->module) << "` reached "
         << report.peak->value << ", above the threshold of " << impl_->options.warn_above;
    report.warning = text.str();
  }
  return report;
}

const std::optional<ActivationPeak>& Monitors::largest() const { return impl_->largest; }

}  // namespace spikeguard
