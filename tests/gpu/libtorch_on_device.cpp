// TorchGuard on the device that the argument names. It uses no test library, so that a machine
// with nothing but a compiler and PyTorch can build it.

#include <cmath>
#include <cstdio>
#include <stdexcept>

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include "spikeguard/torch_guard.hpp"
#include "support/thread_job.hpp"

namespace spikeguard::test {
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

struct Line {
  explicit Line(at::Device given) : device(given) { model->to(device); }

  at::Tensor losses_of(const at::Tensor& inputs) {
    return model(inputs).sub(inputs.narrow(1, 0, 8)).square().mean(1);
  }
  at::Tensor batch() const { return at::randn({64, 32}, device); }
  at::Tensor forward_backward() {
    at::Tensor loss = losses_of(batch()).mean();
    loss.backward();
    return loss;
  }

  at::Device device;
  torch::nn::Linear model{32, 8};
  torch::optim::AdamW optimizer{model->parameters()};
};

void check_steps(at::Device device) {
  constexpr double max_norm = 0.1;
  SingleProcess process;
  Line run(device);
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

void check_recover(at::Device device) {
  SingleProcess process;
  Line run(device);
  TorchGuard guard(run.model, run.optimizer, process, {.log = [](auto) {}, .recover = true});
  std::vector<at::Tensor> batches(40);
  for (at::Tensor& each : batches) each = run.batch();
  batches[30][5].fill_(NAN);
  std::int64_t dropped = 0;
  for (const at::Tensor& batch : guard.batches(batches)) {
    dropped += guard.run([&](const at::Tensor& each) { return run.losses_of(each); }, batch)
                   .dropped_samples;
  }
  expect(dropped == 1 && guard.position().step == 40, "recover drops one broken sample");
}

void check_gradients_in_place(at::Device device) {
  for (const bool in_place : {true, false}) {
    SingleProcess process;
    Line run(device);
    TorchGuard guard(run.model, run.optimizer, process, {}, {.gradients_in_place = in_place});
    const at::Tensor loss = run.forward_backward();
    const at::Tensor held = run.model->weight.grad();
    guard.step(loss);
    const at::Tensor before = run.model->weight.clone();
    held.fill_(0.01);
    try {
      const bool moves = guard.step(loss).applied && !run.model->weight.equal(before);
      expect(in_place && moves && held.is_same(run.model->weight.grad()),
             "gradients stay in place");
    } catch (const Error& error) {
      expect(!in_place && std::string(error.what()).find("gradients_in_place") != std::string::npos,
             "refilled gradients that were dropped are refused");
    }
  }
}

void check_replaced_parameter(at::Device device) {
  SingleProcess process;
  Line run(device);
  TorchGuard guard(run.model, run.optimizer, process);
  guard.step(run.forward_backward());
  at::Tensor& replaced = run.optimizer.param_groups()[0].params()[0];
  replaced = at::ones({3}, device).requires_grad_();
  replaced.mutable_grad() = at::full({3}, NAN, device);
  expect(!guard.step(run.forward_backward()).applied, "a parameter in another's place is guarded");
}

// Stands in for a CUDA-aware MPI, and notes what it is handed.
class Transport final : public Communicator {
 public:
  Transport(Communicator& ranks, at::Device device, bool reads_cuda)
      : ranks_(ranks), device_(device), reads_cuda_(reads_cuda) {}

  int rank() const override { return ranks_.rank(); }
  int size() const override { return ranks_.size(); }
  void sum(std::span<double> values) override {
    ++sums;
    ranks_.sum(values);
  }
  std::vector<std::string> all_gather(std::string_view bytes) override {
    return ranks_.all_gather(bytes);
  }
  void sum_floats(std::span<float> values) override {
    const at::Tensor given = at::from_blob(values.data(), {std::ssize(values)});
    ++(device_.is_cuda() && given.is_pinned() ? pinned : pageable);
    ranks_.sum_floats(values);
  }
  bool sum_cuda_floats(std::span<float> values) override {
    if (!reads_cuda_ || values.empty()) return reads_cuda_;
    ++direct;
    const at::Tensor given = at::from_blob(values.data(), {std::ssize(values)}, device_);
    const at::Tensor on_host = given.cpu();
    ranks_.sum_floats({on_host.mutable_data_ptr<float>(), values.size()});
    given.copy_(on_host);
    return true;
  }

  int sums = 0;
  int pageable = 0;
  int pinned = 0;
  int direct = 0;

 private:
  Communicator& ranks_;
  at::Device device_;
  bool reads_cuda_;
};

void check_averaging(at::Device device, bool reads_cuda) {
  const std::vector<std::pair<std::vector<std::int64_t>, at::ScalarType>> shapes{
      {{3000, 3000}, at::kFloat}, {{7}, at::kFloat},     {{1000, 3000}, at::kBFloat16},
      {{1500, 2000}, at::kFloat}, {{5, 3}, at::kDouble}, {{9}, at::kHalf}};
  const auto pattern = [&](const auto& shape) {
    const at::Tensor counted = at::arange(c10::multiply_integers(shape.first), device);
    return counted.remainder(31).view(shape.first).to(shape.second);
  };
  run_ranks(2, [&](Communicator& ranks) {
    Transport transport(ranks, device, reads_cuda);
    std::vector<at::Tensor> parameters;
    for (const auto& shape : shapes) {
      parameters.push_back(at::zeros_like(pattern(shape)).requires_grad_());
      parameters.back().mutable_grad() = pattern(shape).mul_(1 + (2 * ranks.rank()));
    }
    average_gradients(parameters, transport);
    bool is_right = true;
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      is_right = is_right && parameters[i].grad().equal(pattern(shapes[i]).mul_(2));
    }
    if (ranks.rank() > 0 && is_right) return;
    expect(is_right, "two ranks' gradients are averaged");
    if (!device.is_cuda()) return;
    expect(transport.pageable == 0 && (reads_cuda ? transport.pinned : transport.direct) == 0,
           reads_cuda ? "a CUDA-aware transport gets device memory" : "others get pinned memory");
  });
}

void check_collectives(at::Device device) {
  run_ranks(2, [&](Communicator& ranks) {
    Transport transport(ranks, device, false);
    Line run(device);
    TorchGuard guard(run.model, run.optimizer, transport);
    const auto sums_of_step = [&](bool has_bias) {
      run.model->weight.mutable_grad() = at::ones_like(run.model->weight);
      if (has_bias) run.model->bias.mutable_grad() = at::ones_like(run.model->bias);
      transport.sums = 0;
      guard.step(at::ones({}, device));
      return transport.sums;
    };
    const std::vector counts{sums_of_step(true), sums_of_step(true),
                             sums_of_step(ranks.rank() == 0), sums_of_step(ranks.rank() == 0)};
    if (ranks.rank() > 0) return;
    expect(counts == std::vector{2, 1, 2, 1},
           "beside the gradients a step sums once, or twice if other parameters have one");
  });
}

void run_on(at::Device device) {
  if (device.is_cuda()) expect(Scanner::has_cuda(), "the kernels are in use");
  // A first tensor starts the device, and says which one is meant.
  device = at::zeros({1}, device).device();
  at::manual_seed(0);
  check_steps(device);
  {
    std::printf("On a stream other than the default:\n");
    const c10::StreamGuard other(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device));
    check_steps(device);
  }
  check_recover(device);
  check_gradients_in_place(device);
  check_replaced_parameter(device);
  check_averaging(device, false);
  check_averaging(device, true);
  check_collectives(device);
}

}  // namespace
}  // namespace spikeguard::test

int main(int count, char** arguments) try {
  spikeguard::test::run_on(at::Device(count > 1 ? arguments[1] : "cpu"));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
