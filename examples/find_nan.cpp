// Finds a NaN that is born in the backward pass, in two ways, and then measures the model.

#include <iostream>

#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "spikeguard/anomaly.hpp"
#include "spikeguard/monitors.hpp"
#include "spikeguard/torch_guard.hpp"

namespace {

torch::Tensor compress(const torch::Tensor& x) {
  const spikeguard::NamedScope scope("compress");
  return torch::where(x > 0, x.sqrt(), 0);
}

struct Net : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return head(compress(encoder(x))); }

  torch::nn::Linear encoder = register_module("encoder", torch::nn::Linear(8, 16));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(16, 1));
};

void stop_at_the_first(Net& model, const torch::Tensor& batch) {
  try {
    spikeguard::DetectAnomaly probe(model);
    probe.check_input(batch);
    model.forward(batch).mean().backward();
  } catch (const spikeguard::AnomalyError& error) {
    std::cerr << error.what() << '\n';
  }
}

void diagnose_on_failure(Net& model, const torch::Tensor& batch) {
  spikeguard::SingleProcess process;
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  optimizer.zero_grad();
  spikeguard::TorchGuard guard(model, optimizer, process);
  guard.step([&] {
    auto loss = model.forward(batch).mean();
    loss.backward();
    return loss;
  });
}

void measure(Net& model, const torch::Tensor& batch) {
  spikeguard::Monitors monitors(model, {});
  {
    const spikeguard::Monitors::Watch watch(monitors);
    model.forward(batch).mean().backward();
  }
  for (const auto& [name, value] : monitors.report().values) {
    std::cout << name << ' ' << value << '\n';
  }
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  Net model;
  const auto batch = torch::randn({4, 8});
  stop_at_the_first(model, batch);
  diagnose_on_failure(model, batch);
  measure(model, batch);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
