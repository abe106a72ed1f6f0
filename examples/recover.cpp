// A run with two broken samples and a learning rate that is far too high. `recover` saves it.
//
//   mpirun -n 2 recover --no-guard   # ends with a useless model
//   mpirun -n 2 recover --watch      # the same, but the guard reports what it sees
//   mpirun -n 2 recover              # the guard drops the samples and caps the rate
//
// It writes into the folder `run`. Delete that to start afresh.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <stdexcept>
#include <string_view>
#include <vector>

#include <torch/data/example.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/utils.h>

#include <spikeguard/mpi.hpp>
#include <spikeguard/torch_guard.hpp>

namespace {

using Batch = torch::data::Example<>;

Batch points_on_a_wave(std::int64_t count) {
  const auto x = torch::randn({count, 1});
  return {x, (2 * x).sin() + 0.1 * torch::randn_like(x)};
}

// The rate climbs from a thousandth of its peak to the peak in 300 steps.
class WarmUp : public torch::optim::LRScheduler {
 public:
  using LRScheduler::LRScheduler;
  static double rate(unsigned step) {
    constexpr double peak = 1.0;
    return peak * std::pow(1000, std::min((step / 300.0) - 1, 0.0));
  }

 private:
  std::vector<double> get_lrs() override { return {rate(step_count_ + 1)}; }
};

spikeguard::GuardOptions options_for(std::string_view flag) {
  if (flag == "--no-guard") return {.directory = "run", .enabled = false};
  if (flag == "--watch") return {.directory = "run", .watch = true};
  if (flag.empty()) return {.directory = "run", .recover = true};
  throw std::invalid_argument("usage: recover [--no-guard | --watch]");
}

void train(const spikeguard::GuardOptions& options) {
  spikeguard::MpiCommunicator communicator;
  torch::manual_seed(communicator.rank());  // each rank has data of its own
  std::vector<Batch> loader(600);
  for (Batch& batch : loader) batch = points_on_a_wave(16);
  if (communicator.rank() == communicator.size() - 1) {
    loader[400].target[5] = -9999;  // a sensor's code for "no reading"
    loader[468].target[11] = -9999;
  }
  const Batch held_out = points_on_a_wave(1000);

  torch::nn::Sequential model(torch::nn::Linear(1, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 1));
  torch::optim::AdamW optimizer(model->parameters(), WarmUp::rate(0));
  WarmUp warm_up(optimizer);

  const auto loss_of = [&](const Batch& batch) {
    return (model->forward(batch.data) - batch.target).square().mean(1);  // one for each sample
  };

  spikeguard::TorchGuard guard(model, optimizer, communicator, options, {.schedulers = {&warm_up}});
  for ([[maybe_unused]] const auto epoch : guard.epochs(1)) {
    for (auto& batch : guard.batches(loader)) {
      guard.run(loss_of, batch);  // forward, backward and the step
    }
  }

  if (communicator.rank() == 0)
    std::cout << "held-out loss " << loss_of(held_out).mean().item<double>() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(options_for(argc > 1 ? argv[1] : ""));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
