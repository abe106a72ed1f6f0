#include <map>
#include <tuple>

#include <torch/data/example.h>
#include <torch/optim/sgd.h>
#include <boost/test/unit_test.hpp>

#include "training/learner.hpp"

// TorchGuard::run under `recover`. tests/recovery has the drills for each cause.
BOOST_AUTO_TEST_SUITE(guarded_run)

using namespace spikeguard;
using namespace spikeguard::test;

// Three sound batches at a rate of 0, then one with NaNs in the last rank's rows 1 and 4.
template <class Pack, class Unpack, class... Select>
void check_kind_of_batch(Pack pack, Unpack unpack, const Select&... select) {
  torch::nn::Linear model(5, 1);
  torch::optim::SGD optimizer(model->parameters(), 0);
  TorchGuard guard(model, optimizer, job(), quietly({.recover = true}));
  const at::Tensor before = model->bias.clone();
  Verdict verdict;
  for (const int index : guard.batches(std::vector{0, 1, 2, 3})) {
    const at::Tensor rows = make_rows(6, index);
    if (index == 3) optimizer.param_groups()[0].options().set_lr(1);
    if (index == 3 && is_last_rank()) rows[1][0] = rows[4][2] = nan32;
    // Each sample's gradient of the bias is its rank.
    const auto loss_of = [&](const auto& batch) {
      return model(unpack(batch)).mean() * job().rank();
    };
    verdict = guard.run(loss_of, pack(rows), select...);
  }
  BOOST_TEST((verdict.applied && verdict.cause == Cause::samples));
  BOOST_TEST(verdict.dropped_samples == 2);
  const double ranks = job().size();
  const double mean_rank = ((3 * ranks * (ranks - 1)) - (2 * (ranks - 1))) / ((6 * ranks) - 2);
  BOOST_TEST(std::abs((before - model->bias).item<double>() - mean_rank) < 1e-5);
}

struct Opaque {
  at::Tensor rows;
  std::size_t size() const { return rows.size(0); }
};

BOOST_AUTO_TEST_CASE(each_kind_of_batch_is_taken_apart_and_each_sound_sample_counts_the_same) {
  using Fields = std::map<std::string, at::Tensor>;
  using Example = torch::data::Example<>;
  check_kind_of_batch(std::identity(), std::identity());
  check_kind_of_batch(
      [](const auto& rows) { return std::tuple(3, Fields{{"x", rows}}, at::ones(2)); },
      [](const auto& batch) { return std::get<1>(batch).at("x"); });
  check_kind_of_batch(
      [](const auto& rows) {
        std::vector<Example> examples;
        for (const at::Tensor& row : rows.unbind()) examples.emplace_back(row, row);
        return examples;
      },
      [](const auto& examples) {
        std::vector<at::Tensor> rows;
        rows.reserve(examples.size());
        for (const Example& each : examples) rows.push_back(each.data);
        return at::stack(rows);
      });
  check_kind_of_batch([](const auto& rows) { return Opaque{rows}; },
                      [](const Opaque& batch) { return batch.rows; },
                      [](const Opaque& batch, std::span<const std::int64_t> places) {
                        return Opaque{batch.rows.index_select(
                            0, at::tensor(std::vector(places.begin(), places.end())))};
                      });
}

BOOST_AUTO_TEST_CASE(experiments_leave_no_trace) {
  const auto train = [](const GuardOptions& options) {
    Learner learner;
    TorchGuard guard(learner.net, learner.optimizer, job(), quietly(options),
                     {.schedulers = {&learner.scheduler}});
    std::vector<at::Tensor> data(90);
    for (std::size_t index = 0; index < data.size(); ++index)
      data[index] = make_rows(64, static_cast<int>(index));
    data[70].select(1, 4).add_(20);
    for (const at::Tensor& rows : guard.batches(data)) {
      guard.run([&](const at::Tensor& each) { return learner.net.loss(each); }, rows);
    }
    BOOST_TEST((guard.recovery().value_or(RecoverySummary()).experiments > 0) == options.recover);
    return learner.state_and_generator();
  };
  BOOST_TEST((train({.recover = true}) == train({.enabled = false})));
}

BOOST_FIXTURE_TEST_CASE(a_bad_loss_function_is_one_error_on_all_ranks_and_costs_nothing, Learner) {
  TorchGuard guard(net, optimizer, job(), quietly({.recover = true}));
  const auto try_with = [&](const std::string& words, const auto& spoil) {
    for (const at::Tensor& rows : guard.batches(std::vector{make_rows(8)})) {
      const std::string drawn = state_and_generator();
      const auto loss_of = [&](const at::Tensor& each) {
        const at::Tensor loss = net.loss(each);
        return is_last_rank() ? spoil(loss) : loss;
      };
      BOOST_TEST(throws_saying<RankFailure>(words, [&] { guard.run(loss_of, rows); }));
      BOOST_TEST((state_and_generator() == drawn));
      break;
    }
  };
  try_with("one for each of the batch's 8 samples, but returned Float [3]",
           [](const at::Tensor& loss) { return loss.expand(3); });
  try_with("no labels",
           [](const at::Tensor&) -> at::Tensor { throw std::runtime_error("no labels"); });
  BOOST_TEST(guard.position().batch == 0);
}

BOOST_AUTO_TEST_SUITE_END()
