// Which high values the default trains on, and which it refuses. docs/policy.md has the rules.

#include <cmath>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/policy_trials.hpp"

BOOST_AUTO_TEST_SUITE(policy_data)

using namespace spikeguard;
using namespace spikeguard::test;

// What recurs

BOOST_AUTO_TEST_CASE(a_rare_task_is_said_once_and_trained_on_at_any_rank_count_and_level) {
  for (const int ranks : {1, 2, 8, 256}) {
    for (const double level : {1.0, 1e-4, 0.0}) {
      for (const double share : {0.01, 0.05, 0.15}) {
        BOOST_TEST_INFO_SCOPE(ranks << " ranks, level " << level << ", share " << share);
        const std::int64_t batches = ranks > 8 ? 120 : 800;
        const Outcome run(
            batches,
            [&](std::int64_t batch, int rank) {
              const bool is_rare = batch > 40 && chance(batch, rank) < share;
              return (is_rare ? 3 : level) * (1 + jitter(batch, rank));
            },
            ranks);
        BOOST_TEST(!run.raised);
        BOOST_TEST(run.refused.size() <= 12U);
        BOOST_TEST(run.events.size() <= 20U);
      }
    }
  }
}

double rare_task(std::int64_t batch, int /*rank*/) {
  return (batch % 20 == 19 && batch > 40 ? 6 : 2) + jitter(batch);
}

BOOST_AUTO_TEST_CASE(it_takes_four_skips_and_one_sentence_to_learn) {
  const Outcome run(1000, rare_task);
  BOOST_TEST(run.refused == (Batches{59, 79, 99, 119}));
  BOOST_TEST_REQUIRE(run.events.size() == 5U);
  BOOST_TEST(run.events.back().remedy.find("keeps coming back") != std::string::npos);
}

BOOST_AUTO_TEST_CASE(an_action_that_the_user_chose_meets_every_spike) {
  BOOST_TEST(Outcome(1000, rare_task, 1, {.loss = {.on_spike = Action::skip}}).refused.size() ==
             48U);
  const Outcome reported(1000, rare_task, 1, {.loss = {.on_spike = Action::observe}});
  BOOST_TEST((reported.events.size() == 48 && reported.refused.empty()));
  const GuardOptions lightning{.loss = {.detector = DetectorOptions::lightning()}};
  const auto tenfold = [](std::int64_t batch, int) { return std::pow(rare_task(batch, 0), 2); };
  BOOST_TEST(Outcome(1000, tenfold, 1, lightning).refused.size() == 48U);
}

BOOST_AUTO_TEST_CASE(a_fault_is_still_refused_among_hard_batches) {
  const Outcome run(1000, [](std::int64_t batch, int) {
    return batch == 500 ? 100 : batch == 700 ? not_a_number : rare_task(batch, 0);
  });
  BOOST_TEST(run.refused == (Batches{59, 79, 99, 119, 500, 700}));
}

BOOST_AUTO_TEST_CASE(damage_as_high_as_the_hard_batches_is_still_rolled_back) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 400};
  run.trouble = [](std::int64_t batch, int, const Trained& model) {
    return has_trained(model, 305) || batch % 20 == 19 ? 4 : 0;
  };
  BOOST_TEST((run.run() && !has_trained(run.trained, 305) && has_trained(run.trained, 379)));
}

BOOST_AUTO_TEST_CASE(known_values_cost_few_exchanges_between_the_ranks) {
  struct Counting final : Communicator {
    explicit Counting(Communicator& given) : inner(given) {}
    int rank() const override { return inner.rank(); }
    int size() const override { return inner.size(); }
    void sum(std::span<double> values) override { inner.sum(values); }
    std::vector<std::string> all_gather(std::string_view bytes) override {
      ++gathers;
      return inner.all_gather(bytes);
    }
    Communicator& inner;
    int gathers = 0;
  };
  run_ranks(2, [](Communicator& communicator) {
    Counting counting(communicator);
    Guard guard(counting, quietly());
    for (int batch = 0; batch < 1200; ++batch) {
      if (batch == 200) counting.gathers = 0;
      const bool is_rare = batch > 40 && batch % 10 == 5 * communicator.rank();
      PlainGradients gradients(counting, {{(is_rare ? 20 : 1) + jitter(batch)}});
      const Verdict verdict = check_loss(guard, (is_rare ? 6 : 2) + jitter(batch), &gradients);
      if (batch >= 200) BOOST_TEST(verdict.events.empty());
    }
    BOOST_TEST(counting.gathers <= 20);
  });
}

BOOST_AUTO_TEST_CASE(hard_data_that_comes_in_bursts_is_learnt_after_two_rollbacks) {
  const ScratchFolder folder;
  ToyRun run{
      .options = {.directory = folder.path()}, .ranks = 1, .steps = 900, .checkpoint_every = 50};
  run.trouble = [](std::int64_t batch, int, const Trained&) { return batch % 100 >= 94 ? 6 : 0; };
  BOOST_TEST((run.run() && exclusions_of(run).rollback_count() == 2));
  for (const std::int64_t batch : batches_from(780, 799))
    BOOST_TEST(has_trained(run.trained, batch));
}

// What is slight

BOOST_AUTO_TEST_CASE(a_spike_that_gives_back_little_of_what_was_learnt_is_trained_on) {
  const Outcome run(900, [](std::int64_t batch, int) {
    const double level = 2 + (8 * std::exp(static_cast<double>(-batch) / 30)) + jitter(batch);
    return level + (batch == 600 ? 0.5 : 0) + (batch == 800 ? 2.5 : 0);
  });
  BOOST_TEST((run.events.size() == 2 && run.refused == Batches{800}));
}

BOOST_AUTO_TEST_CASE(a_spike_under_the_start_is_trained_on_if_its_gradient_is_ordinary) {
  const auto action_at = [](double loss, std::optional<double> norm, int ranks,
                            const GuardOptions& options = {}) {
    SimulatedJob job(options, ranks);
    for (std::int64_t batch = 0;; ++batch) {
      const double level = 2 + (8 * std::exp(static_cast<double>(-batch) / 30));
      for (int rank = 0; rank < ranks; ++rank) {
        const bool is_hard = batch == 300 && rank == 0;
        job.observe(rank, loss_signal, is_hard ? loss : level + jitter(batch, rank));
        if (norm) job.observe(rank, grad_norm_signal, is_hard ? *norm : 1 + jitter(batch, rank));
      }
      const Verdict verdict = job.check();
      if (batch < 300) continue;
      BOOST_TEST(!verdict.events.empty());
      return verdict.action;
    }
  };
  for (const int ranks : {1, 4}) {
    BOOST_TEST((action_at(6, 1, ranks) == Action::observe));
    BOOST_TEST((action_at(12, 1, ranks) == Action::skip));
    BOOST_TEST((action_at(6, 5, ranks) == Action::skip));
    BOOST_TEST((action_at(6, std::nullopt, ranks) == Action::skip));
    BOOST_TEST((action_at(6, 1, ranks, {.loss = {.on_spike = Action::skip}}) == Action::skip));
  }
}

BOOST_AUTO_TEST_CASE(a_gradient_is_clipped_only_an_order_of_magnitude_out) {
  Told run;
  warm_up(run.guard, run.alone);
  const Verdict twice = run.check(2, 2);
  BOOST_TEST((twice.action == Action::observe && twice.events.size() == 1 && twice.grad_norm == 2));
  BOOST_TEST((run.check(2, 20).action == Action::clip));
}

BOOST_AUTO_TEST_CASE(the_first_signal_after_nothing_but_zeros_is_applied_whole) {
  for (const auto chosen : {std::optional<Action>(), std::optional(Action::clip)}) {
    for (const double size : {1e-8, 1e4}) {
      Told run({.grad_norm = {.on_spike = chosen}});
      for (int batch = 0; batch < 20; ++batch) run.check(0, 0);
      const Verdict verdict = run.check(size, size);
      BOOST_TEST((verdict.applied && verdict.action == Action::observe));
      BOOST_CHECK_CLOSE(verdict.grad_norm, size, 1e-6);
    }
  }
}

BOOST_AUTO_TEST_CASE(no_negative_norm_is_expected_after_a_steep_fall) {
  Detector detector;
  for (const double norm : {3000.0, 900.0, 250.0, 60.0, 20.0, 6.0, 2.0, 1.0, 1.0, 1.0}) {
    const Judgement judgement = detector.update(norm);
    BOOST_TEST((!(judgement.expected < 0) && judgement.limit > 0));
  }
}

// What is gross

BOOST_AUTO_TEST_CASE(a_gross_shard_is_refused_whole_at_any_scale_place_and_rank_count) {
  for (const double scale : {1e-5, 1.0, 1e5}) {
    for (const std::int64_t first : {4, 20, 100}) {
      for (const int ranks : {1, 4}) {
        BOOST_TEST_INFO_SCOPE("scale " << scale << ", from " << first << ", ranks " << ranks);
        const Outcome run(
            200,
            [&](std::int64_t batch, int rank) {
              const bool is_bad = rank == 0 && batch >= first && batch < first + 15;
              return scale * (2 + jitter(batch, rank)) * (is_bad ? 1e6 : 1);
            },
            ranks);
        BOOST_TEST(run.refused == batches_from(first, first + 14));
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(gross_values_are_refused_from_the_second_batch_however_often_they_come) {
  const Outcome run(
      1000, [](std::int64_t batch, int) { return batch % 10 == 1 ? 1e4 : 2 + jitter(batch); });
  BOOST_TEST((run.refused.size() == 100 && run.refused.front() == 1));
}

BOOST_AUTO_TEST_CASE(a_longer_warmup_or_a_tolerance_is_not_overruled) {
  const auto loss = [](std::int64_t batch, int) { return batch == 2 ? 1e4 : 2 + jitter(batch); };
  for (const DetectorOptions& lenient : {DetectorOptions{.warmup = 10}, {.atol = 1e9}}) {
    BOOST_TEST(Outcome(50, loss, 1, {.loss = {.detector = lenient}}).events.empty());
  }
}

BOOST_AUTO_TEST_CASE(gross_data_without_end_stops_the_run_with_or_without_checkpoints) {
  for (const std::int64_t every : {0, 10}) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path()}, .checkpoint_every = every};
    run.trouble = [](std::int64_t batch, int, const Trained& model) {
      BOOST_TEST((model.empty() || model.back() < 50));
      return batch >= 50 ? 1e4 : 0;
    };
    BOOST_TEST(throws_saying<TrainingSpikeException>("budget.in_a_row", [&] { run.run(); }));
  }
}

BOOST_AUTO_TEST_CASE(a_rollback_to_the_very_start_does_not_make_a_gross_shard_the_start) {
  for (const std::int64_t first : {1, 6}) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path()}};
    run.trouble = [=](std::int64_t batch, int, const Trained&) {
      return batch >= first && batch < first + 10 ? 1e6 : 0;
    };
    BOOST_TEST((run.run() && run.trained.front() == first + 10));
  }
}

BOOST_AUTO_TEST_CASE(a_gross_gradient_is_clipped_and_then_refused_but_never_accepted) {
  Told run;
  warm_up(run.guard, run.alone);
  for (int batch = 0; batch < 23; ++batch) {
    BOOST_TEST((run.check(2, 1e6).action == (batch < 3 ? Action::clip : Action::skip)));
  }
  BOOST_CHECK_THROW(run.check(2, 1e6), TrainingSpikeException);
}

BOOST_AUTO_TEST_CASE(a_user_who_trains_on_every_loss_keeps_its_gross_gradient_clipped) {
  Told run({.loss = {.on_spike = Action::observe}});
  warm_up(run.guard, run.alone);
  for (int batch = 0; batch < 40; ++batch) BOOST_TEST((run.check(1e6, 1e6).action == Action::clip));
}

BOOST_AUTO_TEST_CASE(garbage_that_grows_as_it_recurs_becomes_gross) {
  const auto loss = [](std::int64_t batch, int) {
    const bool is_bad = batch > 40 && batch % 50 == 0;
    return is_bad ? 4 * std::pow(1.6, batch / 50) : 2 + jitter(batch);
  };
  const Outcome run(2000, loss);
  for (std::int64_t batch = 0; batch < 2000; ++batch) {
    if (loss(batch, 0) > 2500) BOOST_TEST(std::ranges::binary_search(run.refused, batch), batch);
  }
}

BOOST_AUTO_TEST_CASE(a_gross_shard_is_refused_after_nothing_but_zeros) {
  const Outcome run(60, [](std::int64_t batch, int) { return batch / 10 == 4 ? 1e12 : 0; });
  BOOST_TEST(run.refused == batches_from(40, 49));
}

BOOST_AUTO_TEST_CASE(no_value_under_the_usual_size_is_gross_however_tiny_the_loss_was) {
  const Outcome run(300, [](std::int64_t batch, int) {
    return (batch < 100 ? 1e-8 : 0.5) * (1 + jitter(batch));
  });
  BOOST_TEST((!run.raised && run.refused.size() <= 3));
}

BOOST_AUTO_TEST_SUITE_END()
