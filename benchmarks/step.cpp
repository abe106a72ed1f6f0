// A guarded step of the example, beside one that only averages and clips. Run it under mpirun.

#include <stdexcept>

#include "example_run.hpp"
#include "paired.hpp"
#include "spikeguard/mpi.hpp"
#include "spikeguard/torch_guard.hpp"

int main() try {
  using namespace spikeguard::bench;
  constexpr double max_norm = 0.1;  // So low that every step is clipped.
  spikeguard::MpiCommunicator world;
  at::manual_seed(world.rank());
  // Both train the one model in turn, since two would differ by where their memory lies.
  ExampleRun run;
  const std::vector<at::Tensor> parameters = run.model->parameters();
  spikeguard::TorchGuard guard(run.model, run.optimizer, world, {.max_grad_norm = max_norm});

  const auto guarded = [&] {
    guard.begin_batch();
    if (!guard.step(run.forward_backward()).applied) {
      throw std::runtime_error("a healthy batch was not applied");
    }
  };
  const auto unguarded = [&] {
    run.forward_backward();
    spikeguard::average_gradients(parameters, world);
    spikeguard::clip_gradients(parameters, max_norm);
    run.optimizer.step();
    run.optimizer.zero_grad();
  };
  const Paired result = time_paired(guarded, unguarded, 1500);
  if (world.rank() == 0) {
    print_result("step_overhead", std::to_string(world.size()) + " ranks", result);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
