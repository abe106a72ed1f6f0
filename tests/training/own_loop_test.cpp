#include <set>

#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/transforms/stack.h>
#include <torch/optim/sgd.h>
#include <boost/test/unit_test.hpp>

#include "training/learner.hpp"

BOOST_AUTO_TEST_SUITE(own_loop)

using namespace spikeguard;
using namespace spikeguard::test;

constexpr int epoch_count = 3;
constexpr std::int64_t batches_per_epoch = 7;
constexpr double max_norm = 0.5;

// A stock, shuffling loader of 13 micro-batches, so that an epoch's last batch is short.
auto make_loader(std::size_t workers = 0) {
  return torch::data::make_data_loader(
      torch::data::datasets::TensorDataset(make_rows(std::int64_t{13} * 32))
          .map(torch::data::transforms::Stack<torch::data::TensorExample>()),
      torch::data::DataLoaderOptions(32).workers(workers));
}

// A user's loop, with dropout, BatchNorm, accumulation, a scheduler and work between epochs.
struct Loop {
  std::filesystem::path directory;
  std::filesystem::path excluded;
  std::int64_t checkpoint_every = 0;
  std::size_t workers = 0;
  Action on_spike = Action::skip;
  /// On the last rank, the target of these batches is NaN, or wild.
  std::set<std::int64_t> nan_batches;
  std::set<std::int64_t> wild_batches;
  std::int64_t stops_at = -1;

  Position position;
  int rollbacks = 0;

  std::string run() {
    Learner learner;
    GuardOptions options{.directory = directory,
                         .excluded = excluded,
                         .max_grad_norm = max_norm,
                         .rollback = {.lookback = 2, .probation = 0, .lr_scale = 0.5}};
    options.set_on_spike(on_spike);
    TorchGuard guard(learner.net, learner.optimizer, job(), quietly(options),
                     {.checkpoint_every = checkpoint_every, .schedulers = {&learner.scheduler}});
    const auto loader = make_loader(workers);
    for ([[maybe_unused]] const auto epoch : guard.epochs(epoch_count)) {
      for (auto& micro_batches : guard.batches(loader, 2)) {
        const std::int64_t batch = guard.position().batch;
        for (auto& micro_batch : micro_batches) {
          const auto target = micro_batch.data.select(1, 4);
          if (is_last_rank() && nan_batches.contains(batch)) target.fill_(nan32);
          if (is_last_rank() && wild_batches.contains(batch)) target.fill_(500);
          const at::Tensor loss = learner.net.loss(micro_batch.data);
          (loss / std::ssize(micro_batches)).backward();
          guard.observe(loss);
        }
        if (batch == stops_at && is_last_rank()) guard.engine().request_stop();
        guard.step();
      }
      at::rand({1});
    }
    position = guard.position();
    rollbacks = guard.engine().rollbacks();
    return learner.state_and_generator();
  }

  std::string record() const { return shared_file(directory / "excluded_batches.jsonl"); }
};

std::string unguarded_run() {
  Learner learner;
  const auto loader = make_loader();
  for (int epoch = 0; epoch < epoch_count; ++epoch) {
    int micro = 0;
    for (auto& micro_batch : *loader) {
      const bool is_last = ++micro == 13;
      (learner.net.loss(micro_batch.data) / (is_last ? 1 : 2)).backward();
      if (micro % 2 != 0 && !is_last) continue;
      average_gradients(learner.net.parameters(), job());
      clip_gradients(learner.net.parameters(), max_norm);
      learner.optimizer.step();
      learner.scheduler.step();
      learner.optimizer.zero_grad();
    }
    at::rand({1});
  }
  return learner.state_and_generator();
}

BOOST_AUTO_TEST_CASE(a_healthy_run_is_bit_equal_to_an_unguarded_one) {
  const ScratchFolder folder;
  Loop loop{.directory = folder.path(), .checkpoint_every = 5};
  BOOST_TEST((loop.run() == unguarded_run()));
  BOOST_TEST((loop.position == Position{21, 21, epoch_count, 0}));
}

BOOST_AUTO_TEST_CASE(a_stop_at_every_batch_changes_nothing) {
  const ScratchFolder folder;
  Loop unbroken{.directory = folder / "unbroken", .nan_batches = {7, 15}, .wild_batches = {12}};
  Loop broken = unbroken;
  broken.directory = folder / "broken";
  const std::string expected = unbroken.run();
  BOOST_TEST(unbroken.position.step == 18);
  for (broken.stops_at = 0; broken.stops_at < epoch_count * batches_per_epoch; ++broken.stops_at) {
    broken.run();
    BOOST_TEST(broken.position.batch == broken.stops_at + 1);
  }
  BOOST_TEST((broken.run() == expected));
  BOOST_TEST(broken.record() == unbroken.record());
}

BOOST_AUTO_TEST_CASE(a_restart_after_a_raise_skips_the_batch_and_so_does_a_run_from_scratch) {
  const ScratchFolder folder;
  Loop loop{.directory = folder / "run",
            .checkpoint_every = 3,
            .on_spike = Action::raise,
            .wild_batches = {11}};
  BOOST_CHECK_THROW(loop.run(), TrainingSpikeException);
  const std::string record = loop.record();
  const std::string restarted = loop.run();
  BOOST_TEST((loop.position.step == 20 && loop.record() == record));

  Loop fresh{.directory = folder / "fresh", .excluded = loop.directory, .on_spike = Action::raise};
  BOOST_TEST((fresh.run() == restarted));
  BOOST_TEST(fresh.record() == record);
}

BOOST_AUTO_TEST_CASE(rollbacks_within_and_across_epochs_equal_a_run_from_scratch) {
  for (const std::size_t workers : {0, 2}) {
    const ScratchFolder folder;
    Loop loop{.directory = folder / "run",
              .checkpoint_every = 2,
              .workers = workers,
              .on_spike = Action::rollback,
              .nan_batches = {8, 18}};
    const std::string rolled_back = loop.run();
    BOOST_TEST((loop.rollbacks == 2 && loop.position.step == 15));
    Loop fresh{.directory = folder / "fresh", .excluded = loop.directory, .workers = workers};
    BOOST_TEST((fresh.run() == rolled_back));
    BOOST_TEST(fresh.record() == loop.record());
  }
}

BOOST_AUTO_TEST_CASE(streams_of_unequal_length_end_together) {
  for (const int shortest : {10, 0}) {
    Learner learner;
    std::string reports;
    TorchGuard guard(learner.net, learner.optimizer, job(), quietly({}, &reports));
    for (auto& rows : guard.batches(std::vector(is_last_rank() ? shortest : 13, make_rows(16)))) {
      const at::Tensor loss = learner.net.loss(rows);
      loss.backward();
      guard.step(loss);
    }
    BOOST_TEST((guard.position().step == shortest && same_on_all_ranks(learner.weights())));
    if (job().rank() < last_rank())
      BOOST_TEST(learner.net.norm->num_batches_tracked.item<int>() == shortest);
    BOOST_TEST(has_words(reports, "ran out of data") == (job().rank() == 0 && job().size() > 1));
  }
}

// Counts from where it was told to seek.
struct Seekable {
  void seek(std::int64_t /*epoch*/, std::int64_t items) { first = items; }
  auto begin() { return numbers.begin() + first; }
  auto end() { return numbers.end(); }

  std::vector<int> numbers{0, 1, 2, 3, 4, 5};
  std::int64_t first = -1;
};

BOOST_AUTO_TEST_CASE(a_loop_goes_on_where_it_was_left_and_seeks_if_it_can) {
  Learner learner;
  TorchGuard guard(learner.net, learner.optimizer, job(), quietly());
  Seekable loader;
  std::vector<int> seen;
  for (const int last : {3, 5}) {
    for (const int number : guard.batches(loader)) {
      seen.push_back(number);
      guard.step();
      if (number == last) break;
    }
  }
  BOOST_TEST(seen == loader.numbers);
  BOOST_TEST(loader.first == 4);
}

BOOST_AUTO_TEST_CASE(a_batch_without_a_step_and_a_rank_that_leaves_end_all_ranks) {
  Learner learner;
  const std::vector numbers{0, 1, 2};
  TorchGuard guard(learner.net, learner.optimizer, job(), quietly());
  BOOST_TEST(throws_saying<RankFailure>("got no step()", [&] {
    for (const int number : guard.batches(numbers)) {
      if (number != 1 || !is_last_rank()) guard.step();
    }
  }));
  BOOST_TEST(throws_saying<Error>(is_last_rank() ? "mine" : "left the run", [&] {
    TorchGuard inner(learner.net, learner.optimizer, job(), quietly());
    if (is_last_rank()) throw Error("mine");
    inner.step();
  }));
}

BOOST_AUTO_TEST_CASE(a_checkpoint_holds_extra_state_and_refuses_another_model_by_name) {
  const ScratchFolder folder;
  const GuardOptions options = quietly({.directory = folder.path()});
  std::string note = "rank " + std::to_string(job().rank());
  const TorchOptions with_note{
      .extra_state = {
          {"note", {[&] { return note; }, [&](std::string_view text) { note = text; }}}}};
  Learner learner;
  TorchGuard(learner.net, learner.optimizer, job(), options, with_note).save_checkpoint();
  const std::string saved = std::exchange(note, "");
  {
    const TorchGuard resumed(learner.net, learner.optimizer, job(), options, with_note);
  }
  BOOST_TEST(note == saved);

  Learner wider(9);
  BOOST_TEST(
      throws_saying<InputError>("first.weight is Float [8, 4], but the model's is Float [9, 4]",
                                [&] { TorchGuard(wider.net, wider.optimizer, job(), options); }));
  torch::optim::SGD other(learner.net.parameters(), 1);
  BOOST_TEST(
      throws_saying<InputError>("SGD", [&] { TorchGuard(learner.net, other, job(), options); }));
}

BOOST_AUTO_TEST_SUITE_END()
