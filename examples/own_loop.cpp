// A plain LibTorch loop under the guard. One sample is broken, and its batch is skipped:
//   mpirun -n 2 own_loop DIR
#include <iostream>
#include <limits>

#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <spikeguard/mpi.hpp>
#include <spikeguard/torch_guard.hpp>

namespace {

// Points on a noisy wave.
struct Wave : torch::data::datasets::Dataset<Wave> {
  torch::data::Example<> get(std::size_t index) override {
    return {x[static_cast<std::int64_t>(index)], y[static_cast<std::int64_t>(index)]};
  }
  std::optional<std::size_t> size() const override { return x.size(0); }

  torch::Tensor x = torch::randn({1024, 1});
  torch::Tensor y = (2 * x).sin() + 0.3 * torch::randn_like(x);
};

void train(const char* directory) {
  spikeguard::MpiCommunicator communicator;
  torch::manual_seed(communicator.rank());
  Wave wave;
  if (communicator.rank() == 0) wave.y[500] = std::numeric_limits<float>::quiet_NaN();
  auto loader = torch::data::make_data_loader(wave.map(torch::data::transforms::Stack<>()), 64);
  torch::nn::Sequential model(torch::nn::Linear(1, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 1));
  torch::optim::AdamW optimizer(model->parameters(), 0.02);

  spikeguard::TorchGuard guard(model, optimizer, communicator, {.directory = directory},
                               {.checkpoint_every = 20});
  for (const auto epoch : guard.epochs(3)) {
    spikeguard::Verdict verdict;
    for (auto& batch : guard.batches(loader)) {  // leaves out excluded batches
      auto loss = torch::mse_loss(model->forward(batch.data), batch.target);
      loss.backward();
      verdict = guard.step(loss);  // applies, skips, or throws on every rank
    }
    if (communicator.rank() == 0)
      std::cout << "epoch " << epoch << ": loss " << verdict.loss << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? argv[1] : "run");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
