#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "spikeguard/trainer.hpp"
#include "surface/recorded.hpp"

// The set-up that wrote the LibTorch fixtures, so it must stay as it is. It works in double
// precision and draws only uniform numbers, so that it takes the same course on any CPU.
namespace spikeguard::test {

inline at::Tensor wave(std::int64_t rows, std::int64_t columns, double phase) {
  return (torch::arange(rows * columns, torch::kDouble) * 1.7 + phase).sin().view({rows, columns});
}

inline std::vector<double> numbers_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().to(torch::kDouble).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

struct ToyNet : torch::nn::Module {
  torch::nn::Linear body = register_module("body", torch::nn::Linear(3, 4));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(4));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 1));

  ToyNet() {
    for (const auto& module : children()) module->to(torch::kDouble);
    const torch::NoGradGuard no_grad;
    for (const at::Tensor& each : parameters()) {
      each.copy_(wave(1, each.numel(), 1).view_as(each) / 2);
    }
  }

  at::Tensor loss(const at::Tensor& input) {
    const at::Tensor noisy = input + torch::rand_like(input) / 8;
    return 4 + (head(norm(body(noisy).tanh())) - input.mean(1, true)).square().mean();
  }
};

struct ToyLearner {
  ToyNet net;
  torch::optim::AdamW adam{net.body->parameters(), torch::optim::AdamWOptions(0.01)};
  torch::optim::SGD sgd{{net.norm->weight, net.norm->bias, net.head->weight, net.head->bias},
                        torch::optim::SGDOptions(0.02).momentum(0.5)};
  torch::optim::StepLR scheduler{adam, 7, 0.5};
  /// Bytes of the user's own, not all of them text.
  std::string notes;

  TorchOptions torch_options() {
    return {.checkpoint_every = 6,
            .schedulers = {&scheduler},
            .extra_state = {{"notes",
                             {.save = [this] { return notes; },
                              .load = [this](std::string_view saved) { notes = saved; }}}}};
  }

  Recorded state() {
    Recorded state;
    for (const auto& each : net.named_buffers()) state["buffer/" + each.key()] = numbers_of(*each);
    for (const auto& each : net.named_parameters()) {
      state["parameter/" + each.key()] = numbers_of(*each);
      void* const key = each->unsafeGetTensorImpl();
      if (adam.state().count(key) != 0) {
        const auto& moments = dynamic_cast<torch::optim::AdamWParamState&>(*adam.state().at(key));
        state["exp_avg/" + each.key()] = numbers_of(moments.exp_avg());
        state["exp_avg_sq/" + each.key()] = numbers_of(moments.exp_avg_sq());
        state["step/" + each.key()] = {static_cast<double>(moments.step())};
      } else if (sgd.state().count(key) != 0) {
        const auto& moments = dynamic_cast<torch::optim::SGDParamState&>(*sgd.state().at(key));
        state["momentum/" + each.key()] = numbers_of(moments.momentum_buffer());
      }
    }
    state["lr"] = {adam.param_groups()[0].options().get_lr(),
                   sgd.param_groups()[0].options().get_lr()};
    for (const char byte : notes) state["notes"].push_back(static_cast<unsigned char>(byte));
    return state;
  }
};

/// Twelve batches an epoch, shuffled by the default generator.
struct ToyLoader {
  int rank = 0;
  std::vector<at::Tensor> items;

  auto begin() {
    items.clear();
    for (const double index : numbers_of(torch::rand(12, torch::kDouble).argsort())) {
      items.push_back(wave(16, 3, index + (rank / 2.0)));
    }
    return items.begin();
  }
  auto end() { return items.end(); }
};

/// An endless stream whose place only `tell` knows. A batch is its input and its index.
class ToyStream final : public DataSource {
 public:
  explicit ToyStream(int rank) : rank_(rank) {}

  void start(std::int64_t /*epoch*/) override { offset_ = 0; }
  std::optional<MicroBatch> next() override {
    const auto index = static_cast<double>(offset_++);
    return MicroBatch{wave(16, 3, index + (rank_ / 2.0)), torch::scalar_tensor(index)};
  }
  std::string tell() const override { return std::to_string(offset_); }
  bool seek(const Position& /*position*/, std::string_view told) override {
    offset_ = told.empty() ? 0 : std::stoi(std::string(told));
    return !told.empty();
  }

 private:
  int rank_;
  int offset_ = 0;
};

/// Batches 9 and 33 spike, and batch 21 has a NaN gradient under a finite loss.
inline at::Tensor with_faults(const at::Tensor& loss, std::int64_t batch) {
  if (batch == 21) return loss + (loss * 0).sqrt();
  return batch == 9 || batch == 33 ? loss + 50 : loss;
}

inline GuardOptions toy_options(const std::filesystem::path& directory) {
  return {.directory = directory,
          .data_order = {.seed = 5},
          .grad_norm = {.on_spike = Action::observe},
          .on_non_finite_gradient = Action::rollback,
          .max_grad_norm = 1,
          .rollback = {.lookback = 2, .lr_scale = 0.5, .lr_batches = 14},
          .log = [](std::string_view) {}};
}

}  // namespace spikeguard::test
