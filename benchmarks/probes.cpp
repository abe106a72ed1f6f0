// What each way of looking into the example model costs, beside LibTorch's anomaly mode.

#include <stdexcept>

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include "example_run.hpp"
#include "paired.hpp"
#include "spikeguard/monitors.hpp"
#include "spikeguard/torch_guard.hpp"

int main() try {
  using namespace spikeguard::bench;
  at::set_num_threads(1);
  at::manual_seed(0);
  ExampleRun run;
  spikeguard::SingleProcess process;
  spikeguard::TorchGuard guard(run.model, run.optimizer, process);
  spikeguard::Monitors monitors(*run.model, {});

  const auto require_applied = [](const spikeguard::Verdict& verdict) {
    if (!verdict.applied) throw std::runtime_error("a healthy batch was not applied");
  };
  const auto step_on = [&](const auto& pass) -> Work {
    return [&, pass] { require_applied(guard.step(pass())); };
  };
  const Work plain = step_on([&] { return run.forward_backward(); });
  const Work diagnosing = [&] {
    require_applied(guard.step([&] { return run.forward_backward(); }));
  };
  const Work detecting = step_on([&] {
    const spikeguard::DetectAnomaly probe(*run.model);
    return run.forward_backward();
  });
  const Work monitored = step_on([&] {
    const spikeguard::Monitors::Watch watch(monitors);
    auto loss = run.forward_backward();
    keep(monitors.report());
    return loss;
  });
  const Work libtorch = step_on([&] {
    const torch::autograd::DetectAnomalyGuard anomaly_mode;
    return run.forward_backward();
  });

  print_result("probe_cost", "diagnosis, healthy step", time_paired(diagnosing, plain, 300));
  print_result("probe_cost", "monitors, measured step", time_paired(monitored, plain, 100));
  print_result("probe_cost", "detect_anomaly", time_paired(detecting, plain, 100));
  print_result("libtorch_anomaly_cost", "the example", time_paired(libtorch, plain, 15));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
