// Carries out the runs of test_adapters.py under TorchGuard: libtorch_runs RUNS.json
// python_runs.py does the same, step for step, under spikeguard.Guard.

#include <cmath>
#include <cstdio>
#include <fstream>
#include <limits>
#include <memory>
#include <set>

#include <ATen/Parallel.h>
#include <torch/nn/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>
#include <nlohmann/json.hpp>

#include "spikeguard/mpi.hpp"
#include "spikeguard/torch_guard.hpp"

namespace {

using nlohmann::json;
using namespace spikeguard;

constexpr double nan64 = std::numeric_limits<double>::quiet_NaN();
constexpr double inf64 = std::numeric_limits<double>::infinity();

// Weights and data come from one seed, and the frozen scale differs by rank.
struct Net : torch::nn::Module {
  explicit Net(int rank)
      : weight(register_parameter("weight", at::randn({4}) / 4)),
        tiny(register_parameter("tiny", at::zeros({2}, at::kHalf))),
        frozen(register_parameter("frozen", at::ones({}) + rank, false)),
        seen(register_buffer("seen", at::zeros({}))),
        spare(register_parameter("spare", at::zeros({2}), false)),
        mask(register_buffer("mask", at::zeros({2}))) {}

  // What healthy models hold, and tensors that are awkward to read.
  void add_oddities() {
    register_buffer("lowest_seen", at::full({}, inf64));
    register_buffer("placeholder", at::full({2}, nan64, at::kComplexFloat));
    register_buffer("count", at::zeros({}, at::kLong));
    register_buffer("narrow", at::ones({2}).to(at::kFloat8_e5m2));
    register_buffer("empty", at::zeros({0}));
  }

  at::Tensor loss(const at::Tensor& rows, double dropout) {
    seen.add_(rows.sum());
    const at::Tensor inputs = at::dropout(rows.narrow(1, 0, 4), dropout, true);
    return ((inputs * weight).sum(1) * frozen - rows.select(1, 4)).abs().mean();
  }

  at::Tensor weight;
  at::Tensor tiny;
  at::Tensor frozen;
  at::Tensor seen;
  // The loss depends on neither.
  at::Tensor spare;
  at::Tensor mask;
};

json numbers(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().to(at::kDouble).flatten();
  return std::vector(flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel());
}

json to_json(const Verdict& verdict) {
  json events = json::array();
  for (const Event& event : verdict.events) {
    events.push_back({to_string(event.kind), event.signal, to_string(event.action), event.ranks,
                      event.transient, !event.origin.empty(),
                      event.signal == "weights" ? event.parameters : ""});
  }
  return {{"batch", verdict.batch},
          {"applied", verdict.applied},
          {"action", to_string(verdict.action)},
          {"events", events},
          {"loss", verdict.loss},
          {"grad_norm", verdict.grad_norm},
          {"lr_scale", verdict.lr_scale},
          {"excluded", verdict.excluded},
          {"overflow", verdict.overflow},
          {"stop", to_string(verdict.stop)},
          {"back_to", verdict.rollback ? json(verdict.rollback->to_batch) : json()}};
}

class Run {
 public:
  Run(const json& spec, Communicator& job)
      : spec_(spec), job_(job), net_((at::manual_seed(0), job.rank())) {
    at::manual_seed(1 + job.rank());
    const bool is_short = is_last_rank() && job.size() > 1 && spec["short_stream"];
    for (int batch = 0; batch < (is_short ? 7 : 10); ++batch) {
      data_.push_back(at::randn({256, 5}));
      data_.back().select(1, 4).add_(3);
    }
    if (spec["oddities"]) net_.add_oddities();
    if (spec["optimizer"] == "adam") {
      optimizer_ = std::make_unique<torch::optim::Adam>(std::vector{net_.weight});
    } else if (spec["optimizer"] == "lbfgs") {
      optimizer_ = std::make_unique<torch::optim::LBFGS>(
          std::vector{net_.weight}, torch::optim::LBFGSOptions(0.125).max_iter(3));
    } else {
      optimizer_ = std::make_unique<torch::optim::SGD>(
          std::vector{net_.weight, net_.tiny}, torch::optim::SGDOptions(0.0625).momentum(0.5));
    }
  }

  json go() {
    GuardOptions options{.directory = spec_["folder"].get<std::string>(),
                         .excluded = spec_["excluded"].get<std::string>()};
    options.load(spec_["config"].get<std::string>());
    options.log = [this](std::string_view text) { result_["told"].push_back(text); };
    TorchGuard guard(net_, *optimizer_, job_, options,
                     {.checkpoint_every = spec_["checkpoint_every"]});
    if (spec_["loads_placeholder"]) net_.mask.fill_(nan64);
    try {
      loop(guard);
    } catch (const TrainingSpikeException& raised) {
      result_["verdicts"].push_back(to_json(raised.verdict()));
      result_["error"] = "TrainingSpikeException";
    } catch (const InputError&) {
      result_["error"] = "InputError";
    }
    const Position& at = guard.position();
    result_.update({{"position", {at.batch, at.step, at.epoch, at.batch_in_epoch}},
                    {"stopped", guard.stopped()},
                    {"weights", numbers(net_.weight)},
                    {"frozen", numbers(net_.frozen)},
                    {"buffer", numbers(net_.seen)},
                    {"next_random", numbers(at::rand({1}))}});
    return result_;
  }

 private:
  bool is_last_rank() const { return job_.rank() == job_.size() - 1; }

  void loop(TorchGuard& guard) {
    const auto epoch = [&] {
      for (const at::Tensor& rows : guard.batches(data_)) train(guard, rows);
      auto& group = optimizer_->param_groups()[0].options();
      if (!guard.stopped()) group.set_lr(group.get_lr() / 2);
    };
    if (spec_["loop"] == "epochs") {
      for ([[maybe_unused]] const auto number : guard.epochs(3)) epoch();
    } else if (spec_["loop"] == "range") {
      for (int number = 0; number < 3; ++number) epoch();
    } else {
      for (int batch = 0; batch < 30; ++batch) train(guard, data_[batch % 10]);
    }
  }

  at::Tensor forward_backward(const at::Tensor& rows, std::int64_t batch, const json& fault) {
    const bool is_struck = fault == "nan" || (fault == "transient" && struck_.insert(batch).second);
    at::Tensor loss = net_.loss(is_struck ? rows * nan64 : rows, spec_["dropout"]);
    if (fault == "spike" || fault == "announce") loss = loss + 100;
    if (fault == "nan_grad") loss = loss + (net_.weight.sum() * 0).sqrt();
    (loss * scale_).backward();
    if (spec_["half_gradient"] != 0) {
      net_.tiny.mutable_grad() = at::full({2}, spec_["half_gradient"].get<double>(), at::kHalf);
    }
    return loss;
  }

  void train(TorchGuard& guard, const at::Tensor& rows) {
    const std::int64_t batch = guard.position().batch;
    const json fault = spec_["faults"].value(std::to_string(batch), json());
    const json own_fault = is_last_rank() ? fault : json();
    const auto log = guard.engine().options().directory / "metrics.csv";
    if (fault == "block_log" && job_.rank() == 0) std::filesystem::create_directory(log);
    if (fault == "free_log" && job_.rank() == 0) std::filesystem::remove(log);
    if (own_fault == "stop") guard.engine().request_stop();
    if (own_fault == "announce") guard.announce_change();

    const std::function pass = [&] { return forward_backward(rows, batch, own_fault); };
    Verdict verdict;
    if (spec_["call"] == "function") {
      verdict = guard.step(pass);
    } else if (spec_["call"] == "step") {
      verdict = guard.step(pass());
    } else {
      guard.observe(pass());
      verdict =
          guard.check(spec_["call"] == "scaler" ? std::optional(LossScale{scale_}) : std::nullopt);
      if (net_.tiny.grad().defined()) result_["half_gradient"] = numbers(net_.tiny.grad());
      if (verdict.overflow) scale_ /= 2;
      if (own_fault == "late_nan") guard.observe(at::full({}, nan64));
      step_by_hand(guard, verdict, pass);
    }
    result_["verdicts"].push_back(to_json(verdict));
    if (verdict.rollback && spec_["rate_after_rollback"] != 0) {
      optimizer_->param_groups()[0].options().set_lr(spec_["rate_after_rollback"]);
    }
    if (fault == "bad_update") net_.weight.detach().fill_(nan64);
    if (own_fault.is_string() && verdict.applied) spoil_state(own_fault);
  }

  void spoil_state(const json& fault) {
    if (fault == "nan_buffer") net_.seen.fill_(nan64);
    if (fault == "nan_frozen") net_.spare.fill_(nan64);
    if (fault == "minus_infinity") {
      net_.mask.fill_(-inf64);
      net_.spare.fill_(-inf64);
    }
    if (fault != "inf_moment" && fault != "nan_history") return;
    auto& state = *optimizer_->state().at(net_.weight.unsafeGetTensorImpl());
    if (fault == "inf_moment") {
      dynamic_cast<torch::optim::AdamParamState&>(state).exp_avg_sq().fill_(inf64);
    } else {
      dynamic_cast<torch::optim::LBFGSParamState&>(state).old_dirs().at(0).fill_(nan64);
    }
  }

  void step_by_hand(TorchGuard& guard, const Verdict& verdict,
                    const std::function<at::Tensor()>& pass) {
    if (spec_["optimizer"] != "lbfgs") return guard.apply(verdict);
    if (!verdict.applied) return;
    optimizer_->step([&] {
      optimizer_->zero_grad();
      return pass();
    });
    optimizer_->zero_grad();
  }

  const json& spec_;
  Communicator& job_;
  Net net_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::vector<at::Tensor> data_;
  double scale_ = spec_["call"] == "scaler" ? 1024 : 1;
  std::set<std::int64_t> struck_;
  json result_{{"verdicts", json::array()}, {"told", json::array()}, {"error", nullptr}};
};

}  // namespace

int main(int /*argc*/, char** argv) try {
  MpiCommunicator job;
  at::set_num_threads(1);
  json results;
  for (const json& spec : json::parse(std::ifstream(argv[1]))) {
    results[spec["name"].get<std::string>()] = Run(spec, job).go();
  }
  std::ofstream("rank" + std::to_string(job.rank()) + ".json") << results;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
