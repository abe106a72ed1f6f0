#pragma once

#include <ATen/ops/randint.h>
#include <torch/optim/adamw.h>

#include "train/model.hpp"

namespace spikeguard::bench {

/// The example's model and optimizer, and a new batch of made-up text for every pass.
struct ExampleRun {
  explicit ExampleRun(at::Device given = at::kCPU) : device(given) { model->to(device); }

  at::Tensor forward_backward() {
    constexpr std::int64_t samples = 12;  // One of two ranks' share of the example's batch.
    constexpr std::int64_t letters = 32;
    const std::int64_t length = example::ModelSize().context;
    const at::Tensor text = at::randint(letters, {samples, length + 1}, at::kLong).to(device);
    at::Tensor loss =
        example::next_byte_loss(model(text.narrow(1, 0, length)), text.narrow(1, 1, length));
    loss.backward();
    return loss;
  }

  at::Device device;
  example::ByteTransformer model;
  torch::optim::AdamW optimizer{model->parameters()};
};

}  // namespace spikeguard::bench
