#pragma once

#include <chrono>
#include <limits>
#include <string>

#include <ATen/Parallel.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/utils.h>

#include "spikeguard/mpi.hpp"
#include "spikeguard/torch_guard.hpp"
#include "support/checks.hpp"
#include "support/plain_gradients.hpp"
#include "support/scratch_folder.hpp"

// Every test here runs on all ranks of a real MPI job.
namespace spikeguard::test {

inline constexpr float nan32 = std::numeric_limits<float>::quiet_NaN();
inline constexpr float inf32 = std::numeric_limits<float>::infinity();

inline MpiCommunicator& job() {
  static MpiCommunicator communicator({.deadline = std::chrono::minutes(2)});
  at::set_num_threads(1);
  return communicator;
}
inline int last_rank() { return job().size() - 1; }
inline bool is_last_rank() { return job().rank() == last_rank(); }

inline bool same_on_all_ranks(const std::string& mine) {
  return std::ranges::count(job().all_gather(mine), mine) == job().size();
}

/// A file of rank 0's, on every rank.
inline std::string shared_file(const std::filesystem::path& file) {
  return job().broadcast(job().rank() == 0 ? get_file(file) : "");
}

inline std::string bytes_of(const std::vector<at::Tensor>& tensors) {
  std::string bytes;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor dense = tensor.detach().contiguous();
    bytes.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  return bytes;
}

inline bool has_words(const std::string& text, const std::string& words) {
  return text.find(words) != std::string::npos;
}

struct Net : torch::nn::Module {
  explicit Net(std::int64_t width = 8)
      : first(register_module("first", torch::nn::Linear(4, width))),
        norm(register_module("norm", torch::nn::BatchNorm1d(width))),
        dropout(register_module("dropout", torch::nn::Dropout(0.25))),
        last(register_module("last", torch::nn::Linear(width, 1))) {}

  /// The first four columns are the input, and the fifth is the target.
  at::Tensor loss(const at::Tensor& rows) {
    const auto output = last(dropout(norm(first(rows.narrow(1, 0, 4))).tanh()));
    return (output - rows.narrow(1, 4, 1)).abs().mean();
  }

  torch::nn::Linear first;
  torch::nn::BatchNorm1d norm;
  torch::nn::Dropout dropout;
  torch::nn::Linear last;
};

/// Rows that differ by rank and seed, drawn without the default generator.
inline at::Tensor make_rows(std::int64_t count, std::int64_t seed = 0) {
  auto generator = at::detail::createCPUGenerator((seed * 64) + job().rank());
  auto rows = at::randn({count, 5}, generator);
  rows.select(1, 4).div_(4).add_(2);
  return rows;
}

/// All ranks get the same weights, and then their own dropout masks.
struct Learner {
  explicit Learner(std::int64_t width = 8)
      : net((torch::manual_seed(7), width)),
        optimizer(net.parameters(), torch::optim::AdamWOptions(0.002).weight_decay(0.1)),
        scheduler(optimizer, 4, 0.8) {
    torch::manual_seed(100 + job().rank());
  }

  std::string weights() const { return bytes_of(net.parameters()); }

  /// Weights, buffers, moments, step counts and the learning rate.
  std::string state() {
    std::string bytes = weights() + bytes_of(net.buffers());
    for (const at::Tensor& parameter : net.parameters()) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) continue;
      const auto& moments = dynamic_cast<torch::optim::AdamWParamState&>(*found->second);
      bytes += bytes_of({moments.exp_avg(), moments.exp_avg_sq()}) + std::to_string(moments.step());
    }
    return bytes + bytes_of({at::scalar_tensor(optimizer.param_groups()[0].options().get_lr())});
  }

  std::string state_and_generator() {
    return state() + bytes_of({at::detail::getDefaultCPUGenerator().get_state()});
  }

  Net net;
  torch::optim::AdamW optimizer;
  torch::optim::StepLR scheduler;
};

}  // namespace spikeguard::test
