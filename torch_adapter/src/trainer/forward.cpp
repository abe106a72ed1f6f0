#include "trainer/forward.hpp"

#include <cmath>
#include <vector>

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/nn/module.h>

namespace spikeguard {
namespace {

class Bf16Autocast {
 public:
  explicit Bf16Autocast(at::DeviceType device)
      : device_(device),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        earlier_type_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::set_autocast_dtype(device, at::kBFloat16);
  }
  Bf16Autocast(const Bf16Autocast&) = delete;
  Bf16Autocast& operator=(const Bf16Autocast&) = delete;
  ~Bf16Autocast() {
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, earlier_type_);
    // The cache would serve the next pass this step's weights.
    at::autocast::clear_cache();
  }

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType earlier_type_;
};

// One round of SplitMix64.
std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31U);
}

double rows_of(const MicroBatch& batch) {
  const bool has_rows = !batch.empty() && batch[0].defined() && batch[0].dim() > 0;
  return has_rows ? static_cast<double>(batch[0].size(0)) : 1;
}

// Afterwards each module has its own mode again: a frozen part stays in evaluation.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& model) : modes_{{&model, model.is_training()}} {
    for (const auto& module : model.modules(false)) {
      modes_.emplace_back(module.get(), module->is_training());
    }
    model.eval();
  }
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode() {
    for (const auto& [module, training] : modes_) module->train(training);
  }

 private:
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

}  // namespace

std::uint64_t derive_seed(std::int64_t seed, SeedUse use, std::int64_t index, int rank) {
  std::uint64_t bits = 0;
  for (const std::int64_t part :
       {seed, static_cast<std::int64_t>(use), index, std::int64_t{rank}}) {
    bits = scramble(bits ^ static_cast<std::uint64_t>(part));
  }
  return bits;
}

void seed_for(GuardedModel& model, SeedUse use, std::int64_t index) {
  // Ranks that each take a share of one shuffle must shuffle alike.
  const int rank = use == SeedUse::epoch ? 0 : model.communicator.rank();
  const std::int64_t seed = model.engine.options().data_order.seed.value_or(0);
  model.generators.seed(derive_seed(seed, use, index, rank));
}

Forward::Forward(const LossFunction& loss, const NamedTensors& parameters, bool bf16)
    : loss_(loss),
      device_(parameters.empty() ? at::kCPU : parameters.front().second.device()),
      bf16_(bf16) {}

Loss Forward::operator()(MicroBatch batch, DetectAnomaly* probe) const {
  for (at::Tensor& tensor : batch) {
    if (tensor.defined()) tensor = tensor.to(device_);
  }
  if (probe != nullptr) probe->check_input(batch);
  std::optional<Bf16Autocast> autocast;
  if (bf16_) autocast.emplace(device_.type());
  Loss loss = loss_(batch);
  autocast.reset();

  const double weight = loss.weight.value_or(rows_of(batch));
  if (!std::isfinite(weight) || weight < 0) {
    throw InputError(c10::str("the loss has weight ", weight, ", but needs a finite one from 0"));
  }
  loss.weight = weight;
  if (weight == 0) {
    // A mean over nothing is NaN, and a probe acquits what is thrown away.
    if (probe != nullptr && loss.value.defined()) loss.value = loss.value.nan_to_num();
    return loss;
  }
  require_losses(loss.value, 0);
  if (probe != nullptr) probe->check_loss(loss.value);
  return loss;
}

at::Device device_for(int local_rank) {
  if (!at::hasCUDA()) return at::kCPU;
  const auto visible = static_cast<int>(at::getNumGPUs());
  if (visible == 0) return at::kCPU;
  const at::Device device(at::kCUDA, static_cast<at::DeviceIndex>(local_rank % visible));
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
  return device;
}

std::map<std::string, double> run_validation(GuardedModel& model, const Forward& forward,
                                             DataSource& source, std::optional<std::int64_t> most) {
  std::vector<std::string> names{"loss"};
  for (const auto& [name, options] : model.engine.options().signals) names.push_back(name);
  // For each name, the weighted sum and then the weight.
  std::vector<double> sums(2 * names.size());
  model.run.or_fail_together([&] {
    const EvaluationMode evaluation(model.model);
    const at::NoGradGuard no_grad;
    seed_for(model, SeedUse::epoch, 0);
    source.start(0);
    seed_for(model, SeedUse::validation, 0);
    for (std::int64_t count = 0; !most || count < *most; ++count) {
      auto batch = source.next();
      if (!batch) break;
      Loss loss = forward(std::move(*batch), nullptr);
      const double weight = loss.weight.value_or(0);
      loss.signals["loss"] = mean_loss(loss.value);
      for (std::size_t i = 0; i < names.size() && weight > 0; ++i) {
        const auto found = loss.signals.find(names[i]);
        if (found == loss.signals.end()) continue;
        sums[2 * i] += found->second.item<double>() * weight;
        sums[(2 * i) + 1] += weight;
      }
    }
  });
  model.engine.meet();
  model.communicator.sum(sums);
  std::map<std::string, double> means;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (const double weight = sums[(2 * i) + 1]; weight > 0) {
      means["val_" + names[i]] = sums[2 * i] / weight;
    }
  }
  return means;
}

}  // namespace spikeguard
