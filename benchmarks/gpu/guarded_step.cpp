// TorchGuard on the device that the argument names, then the scan beside torch's own check there.

#include <cmath>
#include <stdexcept>

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "example_run.hpp"
#include "gradients/tensor_scanner.hpp"
#include "paired.hpp"
#include "spikeguard/torch_guard.hpp"
#include "workloads.hpp"

namespace spikeguard::bench {
namespace {

void expect(bool holds, const char* what) {
  std::printf("%s  %s\n", holds ? "ok    " : "FAILED", what);
  if (!holds) throw std::runtime_error("the guarded step is wrong");
}

at::Tensor joined(const std::vector<at::Tensor>& parameters, bool their_gradients = false) {
  std::vector<at::Tensor> parts;
  parts.reserve(parameters.size());
  for (const at::Tensor& each : parameters) {
    parts.push_back((their_gradients ? each.grad() : each).detach().flatten());
  }
  return at::cat(parts).cpu().to(at::kDouble);
}

bool is_close(double value, double expected) { return std::abs(value / expected - 1) < 1e-6; }

void check_steps(at::Device device) {
  constexpr double max_norm = 0.1;
  SingleProcess process;
  ExampleRun run(device);
  const std::vector<at::Tensor> parameters = run.model->parameters();
  TorchGuard guard(run.model, run.optimizer, process, {.max_grad_norm = max_norm});
  const at::Tensor initial = joined(parameters);

  guard.begin_batch();
  const at::Tensor loss = run.forward_backward();
  const at::Tensor unclipped = joined(parameters, true);
  guard.observe(loss);
  const Verdict healthy = guard.check();
  expect(healthy.loss == loss.item<double>(), "the loss comes back with the scan");
  expect(is_close(healthy.grad_norm, unclipped.norm().item<double>()), "the norm is right");
  const auto clipped = joined(parameters, true).norm().item<double>();
  expect(std::abs(clipped / max_norm - 1) < 1e-4, "the gradients are clipped");
  guard.apply(healthy);
  const at::Tensor trained = joined(parameters);
  expect(healthy.applied && !trained.equal(initial), "a healthy batch is applied");

  guard.begin_batch();
  const at::Tensor finite_loss = run.forward_backward();
  parameters.back().grad()[3] = NAN;
  const Verdict faulty = guard.step(finite_loss);
  expect(!faulty.applied && joined(parameters).equal(trained), "a NaN gradient is skipped");

  guard.begin_batch();
  expect(guard.step(run.forward_backward()).applied &&
             joined(parameters).isfinite().all().item<bool>(),
         "the next batch is clean");
}

void time_scan(at::Device device, const char* label, at::ScalarType type) {
  std::vector<at::Tensor> gradients;
  for (const std::int64_t size : gpt2_sizes()) {
    gradients.push_back(at::randn({size}, at::dtype(type).device(device)).mul_(1e-3));
  }
  TensorScanner scanner;
  const auto torch_check = [&] {
    keep(at::stack(at::_foreach_norm(gradients)).norm().isfinite().item<bool>());
  };
  const Paired result = time_paired([&] { scanner.scan(gradients); }, torch_check, 21);
  std::printf(
      "GPT-2 small, %s %9.1f us   _foreach_norm and a finite check: %9.1f us   %.2f x faster\n",
      label, result.ours * 1e6, result.peer * 1e6, 1 / result.ratio);
}

void run_on(at::Device device) {
  if (device.is_cuda()) expect(Scanner::has_cuda(), "the kernels are in use");
  // A first tensor starts the device, and says which one is meant.
  device = at::zeros({1}, device).device();
  check_steps(device);
  {
    std::printf("On a stream other than the default:\n");
    const c10::StreamGuard other(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device));
    check_steps(device);
  }
  time_scan(device, "fp32", at::kFloat);
  time_scan(device, "bf16", at::kBFloat16);
  time_scan(device, "fp16", at::kHalf);
}

}  // namespace
}  // namespace spikeguard::bench

int main(int count, char** arguments) try {
  spikeguard::bench::run_on(at::Device(count > 1 ? arguments[1] : "cuda"));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
