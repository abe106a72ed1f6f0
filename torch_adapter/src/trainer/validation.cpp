#include "trainer/validation.hpp"

#include <vector>

#include <ATen/core/grad_mode.h>
#include <torch/nn/module.h>

#include "trainer/data_cursor.hpp"

namespace spikeguard {
namespace {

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

std::map<std::string, double> run_validation(GuardedModel& model, const Forward& forward,
                                             DataSource& source, std::optional<std::int64_t> most) {
  std::vector<std::string> names{"loss"};
  for (const auto& [name, options] : model.engine.options().signals) names.push_back(name);
  // For each name, the weighted sum and then the weight.
  std::vector<double> sums(2 * names.size());
  model.or_fail_together([&] {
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
      loss.signals["loss"] = loss.value;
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
