// What the default policy makes of hard data, gross data and damage. docs/policy.md has the rules.

#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/toy_run.hpp"
#include "record/exclusion_file.hpp"
#include "spikeguard/detail/simulation.hpp"

BOOST_AUTO_TEST_SUITE(default_policy)

using namespace spikeguard;
using namespace spikeguard::test;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

using Batches = std::vector<std::int64_t>;
using LossAt = std::function<double(std::int64_t batch, int rank)>;

Batches batches_from(std::int64_t first, std::int64_t last) {
  Batches all(last - first + 1);
  std::iota(all.begin(), all.end(), first);
  return all;
}

// What the guard would do with these losses, up to its first raise.
struct Outcome {
  Outcome(std::int64_t batches, const LossAt& loss, int ranks = 1,
          const GuardOptions& options = {}) {
    SimulatedJob job(options, ranks);
    for (std::int64_t batch = 0; batch < batches && !raised; ++batch) {
      for (int rank = 0; rank < ranks; ++rank) job.observe(rank, loss_signal, loss(batch, rank));
      const Verdict verdict = job.check();
      events.insert(events.end(), verdict.events.begin(), verdict.events.end());
      if (!verdict.applied) refused.push_back(batch);
      if (verdict.action == Action::raise) raised = verdict;
    }
  }

  std::vector<Event> events;
  Batches refused;
  std::optional<Verdict> raised;
};

// Between 0 and 1, and fixed by its arguments.
double chance(std::int64_t batch, int rank = 0) { return (10 * jitter(batch + 7777, rank)) + 0.5; }

struct Told {
  explicit Told(const GuardOptions& options = {}) : guard(alone, quietly(options, &reports)) {}

  Verdict check(double loss, double norm = 1) {
    PlainGradients gradients(alone, {{norm}});
    return check_loss(guard, loss, &gradients);
  }
  std::ptrdiff_t lines() const { return std::ranges::count(reports, '\n'); }
  bool says(const std::string& words) const { return reports.find(words) != std::string::npos; }

  SingleProcess alone;
  std::string reports;
  Guard guard;
};

bool says(const ToyRun& run, const std::string& words) {
  return run.reports.find(words) != std::string::npos;
}

Exclusions record_of(const ToyRun& run) {
  return read_exclusions(exclusion_path(run.options.directory)).exclusions;
}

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
  BOOST_TEST((run.run() && record_of(run).rollback_count() == 2));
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
  BOOST_TEST(record_of(run).rollback_count() == 4);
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
    BOOST_TEST(record_of(run).lines().empty());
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
    BOOST_TEST(record_of(run).rollback_count() == 1);
  }
}

// Planned changes

BOOST_AUTO_TEST_CASE(a_loss_term_that_is_switched_on_at_a_step_costs_one_rollback) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 300};
  run.trouble = [](std::int64_t, int, const Trained& model) { return model.size() >= 80 ? 10 : 0; };
  BOOST_TEST((run.run() && says(run, "planned change") && record_of(run).rollback_count() == 1));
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

// Giving up

BOOST_AUTO_TEST_CASE(a_requeued_run_gives_up_at_the_same_batch_until_it_is_mended) {
  for (const int every : {1, 2}) {
    for (const double fault : {not_a_number, 1e6}) {
      const ScratchFolder folder;
      ToyRun run{.options = {.directory = folder.path()}, .steps = 300};
      run.trouble = [=](std::int64_t batch, int, const Trained&) {
        return batch >= 30 && batch % every == 0 ? fault : 0;
      };
      BOOST_TEST(throws_saying<TrainingSpikeException>("spikeguard include", [&] { run.run(); }));
      const auto lines = record_of(run).lines().size();
      for (int restart = 0; restart < 3; ++restart) {
        BOOST_CHECK_THROW(run.run(), TrainingSpikeException);
        BOOST_TEST(record_of(run).lines().size() == lines);
      }
      run.trouble = [](auto&&...) { return 0.0; };
      BOOST_TEST(run.run());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_spike_that_was_taken_back_is_trained_on_and_a_nan_is_not) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}};
  run.trouble = [](std::int64_t batch, int, const Trained&) {
    return batch == 85 ? 5 : batch == 88 ? not_a_number : 0;
  };
  run.run();
  BOOST_TEST(!has_trained(run.trained, 85));
  const auto file = exclusion_path(folder.path());
  put_file(file, get_file(file) + R"({"type":"include","first":85,"last":88})" + "\n");
  run.run();
  BOOST_TEST((has_trained(run.trained, 85) && !has_trained(run.trained, 88)));
}

BOOST_AUTO_TEST_CASE(a_burst_that_was_taken_back_is_not_rolled_back_again) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}, .steps = 200};
  run.trouble = [](std::int64_t batch, int, const Trained&) { return batch / 6 == 15 ? 5 : 0; };
  BOOST_TEST((run.run() && !has_trained(run.trained, 92)));
  const auto file = exclusion_path(folder.path());
  put_file(file, get_file(file) + R"({"type":"include","first":70,"last":100})" + "\n");
  BOOST_TEST((run.run() && run.trained == batches_from(0, 199)));
}

BOOST_AUTO_TEST_CASE(the_advice_to_take_batches_back_leaves_out_what_the_user_excluded) {
  const ScratchFolder folder;
  exclude_by_hand(exclusion_path(folder.path()), {{{35, 37}, "private data"}}, [](auto&&) {});
  ToyRun run{.options = {.directory = folder.path()}};
  run.trouble = [](std::int64_t batch, int, const Trained&) {
    return batch >= 30 ? not_a_number : 0;
  };
  BOOST_TEST(throws_saying<TrainingSpikeException>("RUN 30-34 38-53`", [&] { run.run(); }));
}

BOOST_AUTO_TEST_CASE(a_rollback_that_cannot_be_made_costs_no_batch_at_each_restart) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path(), .loss = {.on_level_shift = Action::rollback}},
             .checkpoint_every = 0};
  run.trouble = [](std::int64_t batch, int, const Trained&) { return batch >= 50 ? 5 : 0; };
  for (int start = 0; start < 3; ++start) {
    BOOST_TEST(throws_saying<TrainingSpikeException>("no checkpoint", [&] { run.run(); }));
    BOOST_TEST(record_of(run).lines().size() == 3U);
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

// Watching, and what is said

BOOST_AUTO_TEST_CASE(watching_reports_what_would_be_done_and_does_none_of_it) {
  const ScratchFolder folder;
  Told run({.directory = folder.path(), .on_non_finite_gradient = Action::zero, .watch = true});
  run.guard.set_restore_points({0});
  warm_up(run.guard, run.alone);
  for (int batch = 0; batch < 60; ++batch) {
    const double norm = batch == 0 ? 1e3 : batch == 1 ? not_a_number : 1;
    PlainGradients gradients(run.alone, {{norm}});
    run.guard.observe(batch < 10 ? 2 : 1e6);
    const Verdict verdict = run.guard.check({.gradients = &gradients, .can_retry = true});
    BOOST_TEST((verdict.applied && verdict.action == Action::observe && !verdict.rollback));
    BOOST_TEST(verdict.events.empty() == (batch > 1 && batch < 10));
    const double kept = gradients.values[0][0];
    BOOST_TEST((kept == norm || (std::isnan(kept) && std::isnan(norm))));
  }
  BOOST_TEST(read_exclusions(exclusion_path(folder.path())).exclusions.lines().empty());
  for (const char* words :
       {"would be scaled", "would be skipped", "would roll back", "would raise"}) {
    BOOST_TEST(run.says(words), words);
  }
  BOOST_TEST(run.lines() <= 7, run.reports);
}

BOOST_AUTO_TEST_CASE(an_incident_is_told_when_it_begins_and_counted_when_it_ends) {
  Told run;
  warm_up(run.guard, run.alone);
  for (int batch = 0; batch < 10; ++batch) {
    run.check(not_a_number, not_a_number);
    BOOST_TEST(run.lines() == 1);
  }
  warm_up(run.guard, run.alone, 10);
  BOOST_TEST((run.lines() == 2 && run.says("batches 60-69: this happened 10 times")), run.reports);
  BOOST_TEST(!run.says("finite_only"));
}

BOOST_AUTO_TEST_CASE(a_bad_update_is_told_in_two_lines) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}};
  run.trouble = [](std::int64_t, int, const Trained& model) {
    return has_trained(model, 50) ? 30 : 0;
  };
  run.run();
  BOOST_TEST(std::ranges::count(run.reports, '\n') == 2, run.reports);
}

BOOST_AUTO_TEST_CASE(a_higher_threshold_is_suggested_only_close_to_the_limit) {
  for (const double loss : {2.3, 7.0}) {
    Told run;
    warm_up(run.guard, run.alone);
    BOOST_TEST(!run.check(loss).applied);
    BOOST_TEST(run.says("loss.threshold") == (loss < 3), run.reports);
  }
}

BOOST_AUTO_TEST_CASE(bad_data_or_a_large_gradient_on_one_rank_is_no_evidence_against_its_host) {
  for (const bool in_the_loss : {true, false}) {
    std::string reports;
    run_ranks(2, [&](Communicator& communicator) {
      Guard guard(communicator, quietly({}, &reports));
      for (int fault = 0; fault < 3; ++fault) {
        warm_up(guard, communicator, 40);
        const bool is_hit = communicator.rank() == 1;
        PlainGradients gradients(communicator, {{is_hit ? 3.0 : 1.0}});
        check_loss(guard, is_hit && in_the_loss ? 8 : 2, &gradients);
      }
    });
    BOOST_TEST(reports.find("hardware") == std::string::npos, reports);
    BOOST_TEST((reports.find("was at fault") != std::string::npos) == in_the_loss, reports);
  }
}

// Restarts

BOOST_AUTO_TEST_CASE(a_restart_takes_the_same_decisions_whatever_the_run_has_met) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    std::mt19937 random(seed);
    const auto among = [&](int low, int high) {
      return low + static_cast<int>(random() % (high - low));
    };
    const std::int64_t shard = among(5, 250);
    const std::int64_t spoils = among(30, 250);
    const std::size_t switched_on = among(30, 250);
    const double share = among(0, 12) / 100.0;
    const auto trouble = [=](std::int64_t batch, int rank, const Trained& model) {
      return (chance(batch, rank) < share ? 3 : 0) +
             (batch >= shard && batch < shard + 6 ? 1e5 : 0) +
             (has_trained(model, spoils) ? 60 : 0) + (model.size() >= switched_on ? 2 : 0) +
             (static_cast<double>(model.size()) / 400);
    };
    const ScratchFolder folder;
    FaultyFiles fast_disk;
    const auto make = [&](const std::string& name) {
      return ToyRun{.options = {.directory = folder / name},
                    .steps = 300,
                    .checkpoint_every = 25,
                    .trouble = trouble,
                    .files = &fast_disk};
    };
    ToyRun unbroken = make("unbroken");
    unbroken.run();
    ToyRun broken = make("broken");
    for (std::int64_t batch = 0; batch < 300; batch += among(1, 60)) {
      broken.dies_at = batch;
      broken.run();
    }
    broken.run();
    ToyRun repeated = make("repeated");
    repeated.options.excluded = unbroken.options.directory;
    repeated.run();
    for (const ToyRun* run : {&broken, &repeated}) {
      BOOST_TEST(run->trained == unbroken.trained);
      BOOST_TEST(run->final_state == unbroken.final_state);
      BOOST_TEST(record_of(*run).lines().size() == record_of(unbroken).lines().size());
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
