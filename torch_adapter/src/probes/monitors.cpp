#include "spikeguard/monitors.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <sstream>
#include <unordered_set>

#include "gradients/tensor_scanner.hpp"
#include "probes/locator.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace probes {
namespace {

std::string monitored_name(const Locator::Module& module) {
  return module.path.empty() ? "model" : module.path;
}

/// Gathers the activations of one batch, on their devices.
class ActivationMeter : public Observer {
 public:
  explicit ActivationMeter(Locator& locator) : locator_(locator) { locator_.restart(); }

  void add_input(const std::string& name, const at::Tensor& tensor) {
    const auto values = floating_values(tensor);
    if (!values.defined()) return;
    const auto norms = row_norms(values);
    auto& sample = samples_[name];
    sample.norm_sums.push_back(norms.sum());
    sample.tokens += norms.numel();
    add_extremes(name, values);
  }

  /// Waits for the devices.
  void write(MonitorReport& report) const {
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

  void before(const Call& call) override {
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

  void after(const Call& call, std::span<const at::Tensor> outputs) override {
    locator_.leave(call, outputs);
    for (auto& scope : scopes_) {
      if (scope.measured) continue;
      for (const auto& output : outputs) scope.made.insert(output.unsafeGetTensorImpl());
    }
    if (use_ && !call.traits.allocates && !outputs.empty() && is_data(outputs.front())) {
      add_output(use_->module, outputs.front(), call);
    }
  }

  void scope_entered(std::uint64_t id, const torch::nn::Module* module,
                     std::string_view label) override {
    const auto index = label.empty() ? locator_.index_of(module) : std::nullopt;
    if (index) scopes_.push_back({id, *index});
  }

  void scope_left(std::uint64_t id) override {
    std::erase_if(scopes_, [id](const Scope& scope) { return scope.id == id; });
  }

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

  bool is_data(const at::Tensor& tensor) const {
    return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex()) &&
           !locator_.source_of(tensor);
  }

  std::string name_of(std::size_t module) const {
    return monitored_name(locator_.modules()[module]);
  }

  void add_output(std::size_t module, const at::Tensor& output, const Call& call) {
    const auto values = floating_values(output);
    if (!values.defined()) return;
    // A product to which the bias is then added in place never left the module.
    const Output current{module, output.unsafeGetTensorImpl(), extremes_.size()};
    if (call.traits.in_place && last_output_ == current) extremes_.resize(extremes_.size() - 2);
    add_extremes(name_of(module), values);
    last_output_ = {module, current.tensor, extremes_.size()};
  }

  void add_extremes(const std::string& name, const at::Tensor& values) {
    if (!values.defined()) return;
    auto [lowest, highest] = values.aminmax();
    extremes_.emplace_back(name, std::move(lowest));
    extremes_.emplace_back(name, std::move(highest));
  }

  Locator& locator_;
  std::optional<Locator::Use> use_;
  Output last_output_;
  std::vector<Scope> scopes_;
  std::map<std::size_t, const Locator::Held*> first_parameters_;
  std::map<std::string, Sample> samples_;
  std::vector<std::pair<std::string, at::Tensor>> extremes_;
};

}  // namespace
}  // namespace probes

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
      const auto counts = all_finite ? probes::BadCounts() : probes::count_bad_values(gradients[i]);
      double& norm = report.values[first + i].second;
      norm = counts.clean() ? scanner.norms()[i] : std::numeric_limits<double>::infinity();
      if (counts.nans > 0) norm = std::numeric_limits<double>::quiet_NaN();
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
