// How the default tells damage from a planned change. docs/policy.md has the rules.

#include <cmath>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/policy_trials.hpp"

BOOST_AUTO_TEST_SUITE(policy_damage)

using namespace spikeguard;
using namespace spikeguard::test;

// Damage

double falling(std::int64_t batch) {
  return (2.7 + (3 * std::exp(static_cast<double>(-batch) / 20))) * (1 + jitter(batch));
}

// From batch 300 it grows by this factor in each batch, up to 118.
double diverging(std::int64_t batch, double growth) {
  const double factor = std::pow(growth, std::max<std::int64_t>(batch - 300, 0));
  return falling(batch) * std::min(factor, 118 / 2.7);
}

BOOST_AUTO_TEST_CASE(damage_in_steps_of_any_size_ends_the_run) {
  for (const double growth : {1.0005, 1.005, 1.05, 1.5, 50.0}) {
    const Outcome run(10'000, [&](std::int64_t batch, int) { return diverging(batch, growth); });
    BOOST_TEST_REQUIRE(run.raised.has_value(), "growth " << growth);
    const Event& event = run.raised->events.front();
    BOOST_TEST((event.kind == EventKind::drift && event.expected < 3));
    BOOST_TEST((event.since_batch > 250 && event.since_batch < 600), event.since_batch);
  }
}

BOOST_AUTO_TEST_CASE(steady_stairs_are_no_series_of_planned_changes) {
  for (const std::int64_t every : {0, 50}) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path()},
               .ranks = 1,
               .steps = 2000,
               .checkpoint_every = every};
    run.trouble = [](std::int64_t, int, const Trained& model) {
      return 2 * (std::pow(2, model.size() / 300) - 1);
    };
    BOOST_TEST(throws_saying<TrainingSpikeException>("untrained", [&] { run.run(); }), every);
  }
}

BOOST_AUTO_TEST_CASE(a_lenient_detector_puts_ruin_off_and_does_not_hide_it) {
  for (const DetectorOptions& lenient :
       {DetectorOptions{.threshold = 3 * DetectorOptions{}.threshold}, {.warmup = 2000}}) {
    const auto loss = [](std::int64_t batch, int) { return diverging(batch, 1.005); };
    BOOST_TEST(Outcome(3000, loss, 1, {.loss = {.detector = lenient}}).raised.has_value());
  }
}

BOOST_AUTO_TEST_CASE(a_rise_too_slow_for_the_detector_is_reported) {
  const auto loss = [](std::int64_t batch, int) {
    return 3 + (jitter(batch) / 2) + (static_cast<double>(batch) * 2e-5);
  };
  Detector alone;
  for (std::int64_t batch = 0; batch < 5000; ++batch)
    BOOST_TEST(!alone.update(loss(batch, 0)).event);
  const Outcome run(5000, loss);
  BOOST_TEST((!run.events.empty() && run.events.size() <= 3 && run.refused.empty()));
}

BOOST_AUTO_TEST_CASE(a_run_that_goes_wrong_in_its_first_steps_is_seen) {
  const auto loss = [](double settles_at) {
    return [=](std::int64_t batch, int) {
      constexpr std::array first{5.7, 3.9, 4.2, 6.6, 9.6, 5.3, 22.0, 17.0};
      return batch < 8 ? first.at(batch) : settles_at * (1 + jitter(batch));
    };
  };
  const Outcome recovers(200, loss(3));
  BOOST_TEST((!recovers.raised && recovers.events.at(0).batch <= 8));
  BOOST_TEST(Outcome(200, loss(300)).raised.has_value());
}

BOOST_AUTO_TEST_CASE(the_start_is_the_first_value_that_is_not_zero_and_has_met_no_update) {
  const auto after = [](double first, std::int64_t count) {
    return Outcome(
        300, [=](std::int64_t batch, int) { return batch < count ? first : 50 + jitter(batch); });
  };
  BOOST_TEST(after(5, 1).raised.has_value());
  BOOST_TEST(!after(0, 60).raised.has_value());
}

BOOST_AUTO_TEST_CASE(rollbacks_that_each_seem_to_help_do_not_use_up_the_data) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path(), .rollback = {.probation = 0}}, .ranks = 1};
  run.steps = 900;
  run.trouble = [](std::int64_t, int, const Trained& model) {
    return !model.empty() && model.back() >= 100 && model.back() % 40 == 20 ? 45 : 0;
  };
  BOOST_TEST(throws_saying<TrainingSpikeException>("include RUN 93-", [&] { run.run(); }));
  BOOST_TEST(exclusions_of(run).rollback_count() == 4);
}

BOOST_AUTO_TEST_CASE(one_long_rise_is_told_only_as_it_doubles) {
  Told run({.loss = {.on_level_shift = Action::observe}});
  int drifts = 0;
  for (int batch = 0; batch < 3000; ++batch) {
    drifts += static_cast<int>(run.check(2 + (batch / 100.0) + jitter(batch)).events.size());
  }
  BOOST_TEST((drifts > 20 && run.lines() <= 10), drifts << " drifts in\n" << run.reports);
}

BOOST_AUTO_TEST_CASE(a_noisy_loss_may_grow_as_values_do_in_reinforcement_learning) {
  const Outcome run(20'000, [](std::int64_t batch, int) {
    return -std::log(chance(batch)) * (0.5 + (static_cast<double>(batch) / 500));
  });
  BOOST_TEST((!run.raised && run.refused.size() <= 4));
}

BOOST_AUTO_TEST_CASE(the_user_can_let_the_loss_rise) {
  const auto loss = [](std::int64_t batch, int) { return diverging(batch, 1.005); };
  for (const SignalOptions& lenient :
       {SignalOptions{.on_level_shift = Action::observe}, {.on_spike = Action::observe}}) {
    const Outcome run(2000, loss, 1, {.loss = lenient});
    BOOST_TEST((!run.raised && !run.events.empty()));
  }
}

BOOST_AUTO_TEST_CASE(giving_up_on_damage_keeps_a_good_checkpoint_and_blames_no_batch) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .ranks = 1, .steps = 2000};
  run.trouble = [](std::int64_t, int, const Trained& model) {
    return std::max(static_cast<double>(model.size()) - 300, 0.0) / 100;
  };
  for (int start = 0; start < 2; ++start) {
    BOOST_TEST(throws_saying<TrainingSpikeException>("numbered above 2", [&] { run.run(); }));
    BOOST_TEST(exclusions_of(run).lines().empty());
    const auto kept = CheckpointFolder(folder / "checkpoints").batches();
    BOOST_TEST((kept.front() >= 270 && kept.front() <= 300 && kept.size() <= 6));
  }
}

BOOST_AUTO_TEST_CASE(a_run_that_keeps_one_checkpoint_keeps_one_from_early_in_the_damage_too) {
  for (std::size_t begins = 300; begins < 316; begins += 5) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path()}, .ranks = 1, .steps = 2000};
    run.keep_checkpoints = 1;
    run.trouble = [=](std::int64_t, int, const Trained& model) {
      return static_cast<double>(std::max(model.size(), begins) - begins) / 100;
    };
    BOOST_CHECK_THROW(run.run(), TrainingSpikeException);
    const auto kept = CheckpointFolder(folder / "checkpoints").batches();
    BOOST_TEST((kept.size() == 2 && kept.front() <= 350), kept.front());
  }
}

BOOST_AUTO_TEST_CASE(quick_damage_gets_one_rollback) {
  for (const bool is_of_the_data : {true, false}) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path()}, .ranks = 1, .steps = 600};
    run.trouble = [&](std::int64_t, int, const Trained& model) {
      const auto spoilt =
          is_of_the_data
              ? std::ranges::count_if(model, [](auto batch) { return batch >= 200 && batch < 280; })
              : std::ssize(model) - 200;
      return static_cast<double>(std::max<std::int64_t>(spoilt, 0)) * 0.07;
    };
    if (is_of_the_data) {
      BOOST_TEST((run.run() && run.trouble(0, 0, run.trained) == 0));
    } else {
      BOOST_CHECK_THROW(run.run(), TrainingSpikeException);
    }
    BOOST_TEST(exclusions_of(run).rollback_count() == 1);
  }
}

// Planned changes

BOOST_AUTO_TEST_CASE(a_loss_term_that_is_switched_on_at_a_step_costs_one_rollback) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 300};
  run.trouble = [](std::int64_t, int, const Trained& model) { return model.size() >= 80 ? 10 : 0; };
  BOOST_TEST(
      (run.run() && says(run, "planned change") && exclusions_of(run).rollback_count() == 1));
}

BOOST_AUTO_TEST_CASE(a_noisy_term_that_is_switched_on_is_a_clean_step_too) {
  for (std::int64_t first = 200; first < 220; ++first) {
    const Outcome run(600, [=](std::int64_t batch, int) {
      return (batch < first ? 1 : 8) * (0.4 + (1.2 * chance(batch)));
    });
    BOOST_TEST(!run.raised, first);
  }
}

BOOST_AUTO_TEST_CASE(a_change_that_one_rank_announces_costs_nothing) {
  run_ranks(2, [](Communicator& communicator) {
    std::string reports;
    Guard guard(communicator, quietly({}, &reports));
    warm_up(guard, communicator);
    if (communicator.rank() == 1) guard.announce_change();
    // It waits for a batch that is trained on, and is part of the state meanwhile.
    BOOST_TEST(!check_loss(guard, not_a_number).applied);
    guard.load(guard.save());
    for (int batch = 0; batch < 300; ++batch) {
      const double noise = 1 + (jitter(batch, communicator.rank()) / 2);
      PlainGradients gradients(communicator, {{1e5 * noise}});
      BOOST_TEST(check_loss(guard, 1e4 * noise, &gradients).events.empty());
    }
    BOOST_TEST(!check_loss(guard, 3e4).applied);
  });
}

BOOST_AUTO_TEST_CASE(a_ramp_is_announced_in_each_of_its_batches) {
  Told run;
  warm_up(run.guard, run.alone);
  for (int batch = 0; batch < 400; ++batch) {
    if (batch <= 100) run.guard.announce_change();
    BOOST_TEST(run.check(2 + std::min(batch, 100) + jitter(batch)).events.empty());
  }
}

// Signals that are given now and then

BOOST_AUTO_TEST_CASE(a_sparse_signal_is_traced_back_through_its_own_batches) {
  SingleProcess alone;
  Guard guard(
      alone,
      quietly({.signals = {
                   {"val", {.on_spike = Action::observe, .on_level_shift = Action::rollback}}}}));
  guard.set_restore_points({0, 500});
  for (std::int64_t batch = 0; batch <= 660; ++batch) {
    if (batch % 20 == 0) guard.observe("val", (batch >= 600 ? 9 : 3) + jitter(batch));
    const Verdict verdict = check_loss(guard, 2 + jitter(batch));
    BOOST_TEST_REQUIRE(verdict.rollback.has_value() == (batch == 660));
    if (!verdict.rollback) continue;
    BOOST_TEST(verdict.events.at(0).since_batch == 600);
    BOOST_TEST((verdict.rollback->excluded == BatchRange{580, 600}));
  }
}

BOOST_AUTO_TEST_SUITE_END()
