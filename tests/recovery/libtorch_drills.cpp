// Carries out the drills of test_drills.py under TorchGuard: libtorch_drills DRILLS.json
// python_drills.py does the same under spikeguard.Guard.

#include <cstdio>
#include <fstream>
#include <memory>

#include <ATen/Parallel.h>
#include <torch/data/dataloader.h>
#include <torch/data/samplers/distributed.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>
#include <nlohmann/json.hpp>

#include "spikeguard/mpi.hpp"
#include "spikeguard/torch_guard.hpp"
#include "spikeguard/with_indices.hpp"

namespace {

using nlohmann::json;
using namespace spikeguard;
using Example = torch::data::Example<>;

double number_of(const json& text) { return std::stod(text.get<std::string>()); }

// Six inputs. The target has a second column, which is 0 for a sample whose gradient is to be NaN.
class Rows : public torch::data::datasets::BatchDataset<Rows, Example> {
 public:
  explicit Rows(const json& spec) {
    const std::int64_t count = spec["samples"];
    const at::Tensor inputs = torch::randn({count, 6});
    const at::Tensor target = inputs.narrow(1, 0, 3).sum(1).tanh() + (0.1 * torch::randn({count}));
    rows_ = torch::column_stack({inputs, target, torch::ones({count})});
    for (const json& each : spec["planted"]) {
      rows_[each[0].get<std::int64_t>()][each[1].get<std::int64_t>()] = number_of(each[2]);
    }
  }

  Example get_batch(at::ArrayRef<std::size_t> indices) override {
    const at::Tensor rows = rows_.index_select(
        0, torch::tensor(std::vector<std::int64_t>(indices.begin(), indices.end())));
    return {rows.narrow(1, 0, 6), rows.narrow(1, 6, 2)};
  }
  std::optional<std::size_t> size() const override { return rows_.size(0); }

 private:
  at::Tensor rows_;
};

struct Net : torch::nn::Module {
  explicit Net(bool has_norm)
      : first(register_module("first", torch::nn::Linear(6, 16))),
        last(register_module("last", torch::nn::Linear(16, 1))) {
    if (has_norm) norm = register_module("norm", torch::nn::BatchNorm1d(16));
  }

  at::Tensor forward(const at::Tensor& inputs) {
    const at::Tensor hidden = norm ? norm(first(inputs)) : first(inputs);
    return last(torch::dropout(hidden.relu(), 0.05, true)).select(1, 0);
  }

  torch::nn::Linear first;
  torch::nn::Linear last;
  torch::nn::BatchNorm1d norm = nullptr;
};

std::unique_ptr<torch::optim::Optimizer> optimizer_for(const Net& net, bool is_adam) {
  if (is_adam) return std::make_unique<torch::optim::Adam>(net.parameters(), 0.01);
  return std::make_unique<torch::optim::SGD>(net.parameters(),
                                             torch::optim::SGDOptions(0.02).momentum(0.8));
}

class Drill {
 public:
  Drill(const json& spec, Communicator& job)
      : spec_(spec),
        job_(job),
        size_(number_of(spec["size"])),
        is_mine_(spec["rank"] == job.rank()),
        net_(spec["batch_norm"]),
        optimizer_(optimizer_for(net_, spec["adam"])),
        rows_(spec),
        guard_(
            net_, *optimizer_, job,
            {.directory = spec["name"].get<std::string>(), .log = [](auto) {}, .recover = true}) {}

  json go() {
    json result{{"causes", json::array()}, {"raised", nullptr}};
    auto loader = torch::data::make_data_loader(
        with_indices(rows_),
        torch::data::samplers::DistributedRandomSampler(spec_["samples"], job_.size(), job_.rank()),
        spec_["rows"].get<std::size_t>());
    try {
      for ([[maybe_unused]] const std::int64_t epoch : guard_.epochs(spec_["epochs"])) {
        for (auto& items : guard_.batches(loader, spec_["accumulate"])) {
          spoil(items);
          const Verdict verdict =
              guard_.run_accumulated([&](const Example& rows) { return loss_of(rows); }, items);
          if (verdict.cause) result["causes"].push_back({verdict.batch, to_string(*verdict.cause)});
        }
      }
    } catch (const TrainingSpikeException& error) {
      const auto cause = error.verdict().cause;
      result["raised"] = cause ? to_string(*cause) : "none";
    }
    double weights = 0;
    for (const at::Tensor& each : net_.parameters())
      weights += each.sum(at::kDouble).item<double>();
    result["weights"] = weights;
    return result;
  }

 private:
  std::int64_t since() const { return guard_.position().batch - spec_["at"].get<std::int64_t>(); }
  bool strikes(std::string_view fault) {
    return spec_["fault"] == fault && since() == 0 && !std::exchange(has_struck_, true);
  }

  at::Tensor loss_of(const Example& rows) {
    at::Tensor guess = net_.forward(rows.data);
    const bool lasts = spec_["fault"] == "lasting" && since() >= 0 && since() < 3;
    if (is_mine_ && (lasts || strikes("wrong_output"))) guess = guess + size_;
    if (is_mine_ && strikes("wrong_gradient")) {
      guess.register_hook([this](const at::Tensor& gradient) { return gradient * size_; });
    }
    at::Tensor losses = (guess - rows.target.select(1, 0)).square() +
                        ((0 * guess) + rows.target.select(1, 1)).sqrt() - 1;
    if (spec_["fault"] == "ascent" && since() >= 0) losses = (2 * losses.detach()) - losses;
    return spec_["per_sample"] ? losses : losses.mean();
  }

  void spoil(const std::vector<Indexed<Example>>& items) {
    const at::NoGradGuard no_grad;
    if (strikes("bad_update")) net_.last->weight.add_(size_);
    if (since() != 0) return;
    for (const Example& rows : items) {
      if (spec_["fault"] == "hard_batch") rows.target.select(1, 0).add_(size_);
    }
    if (spec_["fault"] == "hard_samples" && is_mine_) {
      items[0].target.select(1, 0).narrow(0, 0, 2).add_(size_);
    }
  }

  const json& spec_;
  Communicator& job_;
  double size_;
  bool is_mine_;
  bool has_struck_ = false;
  Net net_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  Rows rows_;
  TorchGuard guard_;
};

}  // namespace

int main(int /*argc*/, char** argv) try {
  MpiCommunicator job;
  at::set_num_threads(1);
  json results;
  for (const json& spec : json::parse(std::ifstream(argv[1]))) {
    torch::manual_seed(spec["seed"]);
    results[spec["name"].get<std::string>()] = Drill(spec, job).go();
  }
  std::ofstream("rank" + std::to_string(job.rank()) + ".json") << results;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
