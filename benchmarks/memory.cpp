// How far a run's first check of GPT-2 small raises the peak of its memory, beside the size of the
// gradients. The check scans, averages and clips. Run it under mpirun.

#include <fstream>
#include <stdexcept>

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include "paired.hpp"
#include "spikeguard/mpi.hpp"
#include "spikeguard/torch_guard.hpp"
#include "workloads.hpp"

namespace {

double peak_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  throw std::runtime_error("this system does not tell the peak of a process's memory");
}

void forget_peak() {
  if (!(std::ofstream("/proc/self/clear_refs") << 5 << std::flush)) {
    throw std::runtime_error("this system cannot reset the peak of a process's memory");
  }
}

}  // namespace

int main() try {
  using namespace spikeguard::bench;
  spikeguard::MpiCommunicator world;
  torch::nn::Module model;
  int count = 0;
  for (const std::int64_t size : gpt2_sizes()) {
    model.register_parameter(std::to_string(count++), torch::ones(size));
  }
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  spikeguard::TorchGuard guard(model, optimizer, world, {.max_grad_norm = 1});
  double gradient_bytes = 0;
  for (const at::Tensor& parameter : model.parameters()) {
    parameter.mutable_grad() = torch::ones_like(parameter);
    gradient_bytes += static_cast<double>(parameter.nbytes());
  }

  forget_peak();
  const double before = peak_bytes();
  guard.begin_batch();
  guard.observe(torch::ones({}));
  if (!guard.check().applied) throw std::runtime_error("a healthy batch was not applied");
  const double growth = peak_bytes() - before;
  if (world.rank() == 0) {
    print_result("check_memory", std::to_string(world.size()) + " ranks",
                 {growth, gradient_bytes, growth / gradient_bytes});
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
