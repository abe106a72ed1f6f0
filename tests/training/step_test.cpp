#include <ATen/ops/eye.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <boost/test/unit_test.hpp>

#include "training/learner.hpp"

BOOST_AUTO_TEST_SUITE(guarded_step)

using namespace spikeguard;
using namespace spikeguard::test;

struct Guarded : Learner {
  explicit Guarded(const GuardOptions& options = {})
      : guard(net, optimizer, job(), quietly(options, &reports), {.schedulers = {&scheduler}}) {
    for (int batch = 0; batch < 30; ++batch) guard.step(backward(draw()));
    BOOST_TEST(position().step == 30);
  }

  const Position& position() const { return guard.position(); }
  at::Tensor draw() {
    guard.begin_batch();
    return make_rows(64, position().batch);
  }
  at::Tensor backward(const at::Tensor& rows) {
    at::Tensor loss = net.loss(rows);
    loss.backward();
    return loss;
  }

  std::string reports;
  TorchGuard guard;
};

BOOST_FIXTURE_TEST_CASE(a_fault_on_any_rank_leaves_no_trace_on_any, Guarded) {
  for (int culprit = 0; culprit < job().size(); ++culprit) {
    for (const auto& [column, value] : {std::pair{0, inf32}, {4, nan32}, {4, 50.0F}}) {
      const at::Tensor rows = draw();
      if (job().rank() == culprit) rows.select(1, column).fill_(value);
      const std::string drawn = state_and_generator();
      const Verdict verdict = guard.step(backward(rows));
      BOOST_TEST(!verdict.applied);
      BOOST_TEST(verdict.events.at(0).ranks == std::vector{culprit});
      BOOST_TEST((state_and_generator() == drawn));
      for (int batch = 0; batch < 4; ++batch) BOOST_TEST(guard.step(backward(draw())).applied);
    }
  }
  BOOST_TEST(same_on_all_ranks(weights()));
  BOOST_TEST(reports.empty() == (job().rank() != 0));
  net.eval();
  BOOST_TEST(net.loss(make_rows(8)).isfinite().item<bool>());
}

BOOST_AUTO_TEST_CASE(without_begin_batch_a_skip_restores_buffers_and_draws_new_data) {
  Learner learner;
  TorchGuard guard(learner.net, learner.optimizer, job(), quietly());
  guard.step([&] {
    at::Tensor loss = learner.net.loss(make_rows(8));
    loss.backward();
    return loss;
  });
  const std::string before = learner.state();
  const at::Tensor rows = at::randn({8, 5});
  BOOST_TEST(!guard.step(learner.net.loss(rows * inf32)).applied);
  BOOST_TEST((learner.state() == before));
  BOOST_TEST(!at::randn({8, 5}).equal(rows));
}

BOOST_AUTO_TEST_CASE(zeroing_equals_a_step_on_the_cleaned_gradients) {
  std::vector<std::string> states;
  for (const float value : {0.0F, inf32, nan32}) {
    Guarded run({.on_non_finite_gradient = Action::zero});
    const at::Tensor loss = run.backward(run.draw());
    if (is_last_rank()) run.net.first->weight.mutable_grad()[1][2] = value;
    const Verdict verdict = run.guard.step(loss);
    BOOST_TEST(verdict.applied);
    BOOST_TEST((verdict.action == Action::zero) == (value != 0));
    if (job().rank() == 0) BOOST_TEST(has_words(run.reports, "set to 0") == (value != 0));
    states.push_back(run.state());
  }
  BOOST_TEST((states[1] == states[0] && states[2] == states[0]));
}

BOOST_AUTO_TEST_CASE(weights_that_an_optimizer_made_non_finite_are_caught_and_not_saved) {
  const ScratchFolder folder;
  torch::nn::Linear layer(2, 1);
  layer->to(at::kHalf);
  torch::optim::Adam optimizer(layer->parameters());
  TorchGuard guard(layer, optimizer, job(),
                   quietly({.directory = folder.path(), .on_non_finite_gradient = Action::zero}));
  layer->weight.mutable_grad() = at::full({1, 2}, inf32, at::kHalf);
  BOOST_TEST(guard.step(at::scalar_tensor(1)).applied);
  BOOST_TEST(!guard.save_checkpoint());
  BOOST_TEST(throws_saying<TrainingSpikeException>("weights are not finite",
                                                   [&] { guard.step(at::scalar_tensor(1)); }));
}

BOOST_AUTO_TEST_CASE(a_state_of_a_custom_kind_and_tensors_without_plain_values_are_scanned_safely) {
  struct OwnState : torch::optim::OptimizerParamState {};
  const ScratchFolder folder;
  torch::nn::Linear layer(2, 1);
  torch::optim::Adam optimizer(layer->parameters());
  optimizer.state()[layer->bias.unsafeGetTensorImpl()] = std::make_unique<OwnState>();
  TorchGuard guard(layer, optimizer, job(), quietly({.directory = folder.path()}));
  BOOST_TEST(guard.step(at::scalar_tensor(1)).applied);
  layer->register_buffer("meta", at::empty({2}, at::kMeta));
  layer->register_buffer("quantized", at::quantize_per_tensor(at::ones({2}), 1, 0, at::kQInt8));
  layer->register_buffer("mask", at::full({2}, -inf32).to(at::kFloat8_e5m2));
  layer->register_buffer("rows", at::eye(2).to_sparse_csr());
  BOOST_TEST((guard.step(at::scalar_tensor(nan32)).action == Action::skip));
  layer->register_buffer("sparse", at::full({2}, nan32).to_sparse());
  BOOST_TEST(throws_saying<TrainingSpikeException>("buffer sparse",
                                                   [&] { guard.step(at::scalar_tensor(nan32)); }));
}

BOOST_FIXTURE_TEST_CASE(a_nan_in_one_micro_batch_drops_the_whole_update, Guarded) {
  for (const int bad : {0, 1, 3}) {
    const at::Tensor rows = draw();
    const std::string drawn = state_and_generator();
    for (int micro = 0; micro < 4; ++micro) {
      guard.observe(backward(micro == bad && is_last_rank() ? rows * nan32 : rows));
    }
    BOOST_TEST(guard.step().events.at(0).micro_batch.value_or(-1) == bad);
    BOOST_TEST((state_and_generator() == drawn));
    BOOST_TEST(guard.step(backward(draw())).events.empty());
  }
}

BOOST_AUTO_TEST_CASE(clipping_does_not_spread_a_nan_to_other_parameters) {
  Guarded run({.max_grad_norm = 0.1});
  const at::Tensor loss = run.backward(run.draw());
  if (is_last_rank()) run.net.last->weight.mutable_grad()[0][0] = nan32;
  const Verdict verdict = run.guard.step(loss);
  BOOST_TEST((!verdict.applied && verdict.events.size() == 1));
  BOOST_TEST(verdict.events.at(0).parameters == "last.weight");
}

BOOST_FIXTURE_TEST_CASE(a_loss_scaler_backs_off_and_grows_without_an_event, Guarded) {
  double scale = 0x1p130;
  int overflows = 0;
  for (int batch = 0; batch < 16; ++batch) {
    if (batch == 12) scale *= 2;
    const at::Tensor loss = net.loss(draw());
    (loss.to(at::kDouble) * scale).backward();
    guard.observe(loss);
    const Verdict verdict = guard.check(LossScale{scale});
    guard.apply(verdict);
    BOOST_TEST((verdict.events.empty() && !guard.engine().is_excluded(verdict.batch)));
    BOOST_TEST((verdict.overflow || verdict.grad_norm < 10));
    if (verdict.overflow) scale /= ++overflows < 3 ? 2 : 0x1p100;
  }
  BOOST_TEST(overflows == 3);
}

BOOST_FIXTURE_TEST_CASE(a_rank_with_nothing_to_count_is_no_event, Guarded) {
  const at::Tensor rows = draw();
  guard.observe(backward(is_last_rank() ? rows * nan32 : rows), is_last_rank() ? 0 : 64);
  const Verdict verdict = guard.step();
  BOOST_TEST((verdict.applied && verdict.events.empty() && same_on_all_ranks(weights())));
  BOOST_TEST(net.first->weight.isfinite().all().item<bool>());
}

BOOST_AUTO_TEST_CASE(several_optimizers_average_any_mix_of_gradients) {
  torch::nn::Module model;
  const auto add = [&](const char* name, const at::Tensor& value) {
    return model.register_parameter(name, value + job().rank());
  };
  const auto tied = add("tied", at::zeros({3}));
  model.register_parameter("tied_again", tied);
  const auto unused = add("unused", at::ones({2}));
  const auto rare = add("rare", at::zeros({2}, at::kDouble));
  const auto sparse = add("sparse", at::zeros({4, 2}, at::kBFloat16));
  const auto large = add("large", at::zeros({(1 << 22) + 1}));
  const auto outside = at::zeros({1}).requires_grad_();
  torch::optim::SGD first({tied, rare, large}, 1);
  torch::optim::SGD second({unused, sparse, outside}, torch::optim::SGDOptions(1).weight_decay(1));
  TorchGuard guard(model, {&first, &second}, job(), quietly());
  BOOST_TEST(unused[0].item<double>() == 1);

  const double ranks = job().size();
  for (const auto& each : {tied, large, outside}) {
    each.mutable_grad() = at::full_like(each, 2 * job().rank() + 1);
  }
  if (is_last_rank()) rare.mutable_grad() = at::full_like(rare, ranks);
  sparse.mutable_grad() = at::eye(4, 2, at::kBFloat16).to_sparse();
  second.param_groups()[0].set_options(std::make_unique<torch::optim::SGDOptions>(1));
  const Verdict verdict = guard.step(at::scalar_tensor(1));
  const double squares = (ranks * ranks * static_cast<double>(large.numel() + 4)) + 2 + 2;
  BOOST_CHECK_CLOSE(verdict.grad_norm, std::sqrt(squares), 1e-4);
  for (const auto& each : {tied, large, outside}) BOOST_TEST(each.eq(-ranks).all().item<bool>());
  BOOST_TEST((rare[1].item<double>() == -1 && sparse[1][1].item<double>() == -1));
  BOOST_TEST((unused[0].item<double>() == 1 && !tied.grad().defined()));
}

BOOST_AUTO_TEST_CASE(shards_are_judged_together_and_saved_apart) {
  const ScratchFolder folder;
  const TorchOptions sharded{.placement = [](const std::string&) { return Placement::sharded; }};
  for (int start = 0; start < 2; ++start) {
    torch::nn::Module model;
    const auto shard = model.register_parameter("shard", at::zeros({job().rank() + 1}));
    torch::optim::SGD optimizer(model.parameters(), 1);
    TorchGuard guard(model, optimizer, job(), quietly({.directory = folder.path()}), sharded);
    BOOST_TEST(shard.eq(-start * (job().rank() + 1)).all().item<bool>());
    if (is_last_rank()) shard.mutable_grad() = at::full_like(shard, inf32);
    BOOST_TEST(guard.step().events.at(0).ranks == std::vector{last_rank()});
    shard.mutable_grad() = at::full_like(shard, job().rank() + 1);
    const double ranks = job().size();
    BOOST_CHECK_CLOSE(guard.step().grad_norm, ranks * (ranks + 1) / 2, 1e-4);
    BOOST_TEST(guard.save_checkpoint());
  }
}

BOOST_AUTO_TEST_CASE(a_second_attempt_finds_the_origin_or_clears_the_batch) {
  std::vector<std::string> states;
  for (const int faulty_attempts : {0, 1, 2}) {
    Guarded run;
    const at::Tensor rows = run.draw();
    const std::string drawn = run.state_and_generator();
    int attempts = 0;
    const Verdict verdict = run.guard.step([&] {
      at::Tensor loss = run.net.loss(rows);
      if (++attempts <= faulty_attempts && is_last_rank()) loss = (-loss).log();
      loss.backward();
      return loss;
    });
    BOOST_TEST(attempts == (faulty_attempts == 0 ? 1 : 2));
    if (faulty_attempts == 1) BOOST_TEST(verdict.events.at(0).transient);
    if (faulty_attempts == 2) {
      BOOST_TEST(has_words(verdict.events.at(0).origin, "aten::log"));
      BOOST_TEST((run.state_and_generator() == drawn));
    }
    states.push_back(run.state_and_generator());
  }
  BOOST_TEST((states[1] == states[0]));
}

BOOST_FIXTURE_TEST_CASE(an_exception_on_one_rank_reaches_all_and_undoes_the_batch, Guarded) {
  const at::Tensor rows = draw();
  const std::string drawn = state_and_generator();
  BOOST_TEST(throws_saying<RankFailure>("out of luck", [&] {
    guard.step([&] {
      at::Tensor loss = backward(rows);
      if (is_last_rank()) throw std::runtime_error("out of luck");
      return loss;
    });
  }));
  BOOST_TEST((state_and_generator() == drawn));
  BOOST_TEST(guard.step(backward(draw())).events.empty());
}

BOOST_AUTO_TEST_CASE(misuse_is_refused_with_its_cause) {
  Learner learner;
  if (job().size() > 1) {
    Learner other(is_last_rank() ? 9 : 8);
    BOOST_TEST(throws_saying<InputError>("first.weight as Float [9, 4]",
                                         [&] { TorchGuard(other.net, other.optimizer, job()); }));
  }
  const ScratchFolder folder;
  TorchGuard guard(learner.net, learner.optimizer, job(), {.directory = folder.path()},
                   {.checkpoint_every = 5});
  BOOST_TEST(throws_saying<InputError>("one element", [&] { guard.step(at::ones({2})); }));
  BOOST_TEST(throws_saying<Error>("checkpoint_every", [&] { guard.step(at::ones({1})); }));
}

BOOST_AUTO_TEST_SUITE_END()
