#include <numeric>

#include <torch/data/dataloader.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/samplers/sequential.h>
#include <boost/test/unit_test.hpp>

#include "training/learner.hpp"

// Loops whose data the guard does not draw, or meets under another order.
BOOST_AUTO_TEST_SUITE(own_data)

using namespace spikeguard;
using namespace spikeguard::test;

std::filesystem::path folder_of_the_job(const ScratchFolder& own) {
  return job().broadcast(own.path().string());
}

// From batch 40 on, the rate is far too high.
std::string train_too_fast(const std::filesystem::path& folder, bool begins_batches,
                           std::vector<Event>& heard) {
  Learner learner;
  const at::Tensor late = learner.net.register_parameter("late", at::zeros({1}));
  GuardOptions options = quietly({.directory = folder, .recover = true});
  options.on_event = [&](const Event& event) { heard.push_back(event); };
  TorchGuard guard(learner.net, learner.optimizer, job(), options,
                   {.schedulers = {&learner.scheduler}});
  Verdict verdict;
  for (int batch = 0; batch < 110; ++batch) {
    if (batch == 38) learner.optimizer.add_param_group(std::vector{late});
    if (batch == 40) learner.optimizer.param_groups()[0].options().set_lr(30);
    if (begins_batches && !guard.begin_batch()) continue;
    const at::Tensor loss = learner.net.loss(make_rows(16, batch));
    loss.backward();
    verdict = guard.step(loss);
  }
  BOOST_TEST((verdict.applied && verdict.loss < 3 && verdict.lr_scale < 1));
  BOOST_TEST((guard.position().batch == 110 && guard.engine().is_excluded(40)));
  BOOST_TEST(learner.optimizer.param_groups().size() == 2U);
  return learner.state_and_generator();
}

BOOST_AUTO_TEST_CASE(recover_goes_back_in_place_and_its_record_repeats_the_run) {
  for (const bool begins_batches : {false, true}) {
    const ScratchFolder own;
    const std::filesystem::path folder = folder_of_the_job(own);
    std::vector<Event> heard;
    const std::string first = train_too_fast(folder, begins_batches, heard);
    const auto returns = std::ranges::count(heard, Action::rollback, &Event::action);
    BOOST_TEST((returns > 0) == (job().rank() == 0));
    BOOST_TEST((train_too_fast(folder, begins_batches, heard) == first));
    BOOST_TEST(std::ranges::count(heard, Action::rollback, &Event::action) == returns);
  }
}

BOOST_FIXTURE_TEST_CASE(a_batch_that_one_rank_drops_is_undone_on_all, Learner) {
  TorchGuard guard(net, optimizer, job(), quietly({.recover = true}));
  for (const at::Tensor& rows : guard.batches(std::vector{make_rows(8)})) {
    const std::string drawn = state_and_generator();
    const at::Tensor loss = net.loss(rows);
    loss.backward();
    const Verdict verdict = is_last_rank() ? guard.drop("out of memory") : guard.step(loss);
    BOOST_TEST((verdict.action == Action::skip && state_and_generator() == drawn));
  }
  BOOST_TEST(guard.engine().is_excluded(0));
}

BOOST_FIXTURE_TEST_CASE(data_that_the_body_draws_does_not_come_again_and_again, Learner) {
  TorchGuard guard(net, optimizer, job(), quietly({}));
  std::vector<int> numbers(8);
  std::iota(numbers.begin(), numbers.end(), 0);
  at::Tensor bad;
  for (const int number : guard.batches(numbers)) {
    const at::Tensor rows = at::randn({8, 5});
    if (number == 3) bad = rows;
    const at::Tensor loss = net.loss(rows) * (bad.defined() && rows.equal(bad) ? nan32 : 1);
    loss.backward();
    guard.step(loss);
  }
  BOOST_TEST(guard.position().step == 6);
}

BOOST_AUTO_TEST_CASE(another_batch_size_is_refused_though_no_data_order_was_given) {
  const ScratchFolder own;
  const auto train = [&](std::size_t size) {
    Learner learner;
    TorchGuard guard(learner.net, learner.optimizer, job(),
                     quietly({.directory = folder_of_the_job(own)}));
    const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
        torch::data::datasets::TensorDataset(make_rows(16)), size);
    for ([[maybe_unused]] const auto& batch : guard.batches(loader)) guard.drop("it is a test");
  };
  train(8);
  BOOST_TEST(throws_saying<InputError>("written for global_batch_size", [&] { train(4); }));
}

BOOST_AUTO_TEST_SUITE_END()
