#include <cmath>
#include <limits>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "support/plain_gradients.hpp"
#include "support/thread_job.hpp"

BOOST_AUTO_TEST_SUITE(guard_actions)

using namespace spikeguard;
using namespace spikeguard::test;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr double infinity = std::numeric_limits<double>::infinity();

struct Warmed {
  explicit Warmed(const GuardOptions& options = {}) : guard(alone, quietly(options, &reports)) {
    warm_up(guard, alone);
  }

  SingleProcess alone;
  std::string reports;
  Guard guard;
};

BOOST_AUTO_TEST_CASE(a_spike_is_skipped_and_explained) {
  Warmed run;
  const Verdict verdict = check_loss(run.guard, 5);
  BOOST_TEST((verdict.action == Action::skip && !verdict.applied));
  const Event& event = verdict.events.at(0);
  BOOST_TEST((event.value == 5 && std::abs(event.expected - 2) < 0.1 && event.limit < 5));
  BOOST_TEST(run.reports == describe(event) + "\n");
  BOOST_TEST(event.remedy == "check the data of this batch");
  BOOST_TEST((run.guard.position() == Position{61, 60, 0, 61}));
  BOOST_TEST(run.guard.is_excluded(60));
}

BOOST_AUTO_TEST_CASE(observe_only_reports) {
  Warmed run({.loss = {.on_spike = Action::observe}});
  const Verdict verdict = check_loss(run.guard, 5);
  BOOST_TEST((verdict.applied && verdict.events.size() == 1 && !run.guard.is_excluded(60)));
}

BOOST_AUTO_TEST_CASE(raise_records_the_batch_and_its_lookback_first) {
  Warmed run({.loss = {.on_spike = Action::raise}, .lookback = 2});
  BOOST_CHECK_EXCEPTION(check_loss(run.guard, 5), TrainingSpikeException,
                        [](const auto& raised) { return raised.verdict().batch == 60; });
  BOOST_TEST(
      (!run.guard.is_excluded(57) && run.guard.is_excluded(58) && run.guard.is_excluded(60)));
  BOOST_TEST(check_loss(run.guard, 2).applied);
}

BOOST_AUTO_TEST_CASE(a_gradient_spike_is_clipped_to_the_limit_and_its_parameter_named) {
  Warmed run;
  PlainGradients gradients(run.alone, {{0.6}, {30, 40}});
  const Verdict verdict = check_loss(run.guard, 2, &gradients);
  BOOST_TEST((verdict.applied && verdict.action == Action::clip));
  BOOST_TEST(verdict.events.at(0).parameters == "p1 (100%)");
  BOOST_CHECK_CLOSE(gradients.scan(Placement::local).norm, verdict.events[0].limit, 1e-4);
}

BOOST_AUTO_TEST_CASE(one_wild_rank_is_clipped_alone) {
  run_ranks(2, [](Communicator& communicator) {
    Guard guard(communicator, quietly());
    warm_up(guard, communicator);
    const bool is_wild = communicator.rank() == 1;
    PlainGradients gradients(communicator, {{is_wild ? 0.0 : 1.0}, {is_wild ? 1e6 : 0.0}});
    check_loss(guard, 2, &gradients);
    BOOST_TEST(gradients.values[0][0] == 0.5);
    BOOST_TEST(gradients.values[1][0] < 2);
  });
}

BOOST_AUTO_TEST_CASE(zero_clears_only_the_bad_elements_and_then_doubts_the_weights) {
  Warmed run({.on_non_finite_gradient = Action::zero});
  PlainGradients gradients(run.alone, {{0.6}, {infinity, 0.8, not_a_number}});
  const Verdict verdict = check_loss(run.guard, 2, &gradients);
  BOOST_TEST((verdict.applied && verdict.action == Action::zero));
  BOOST_TEST(gradients.values[1] == (std::vector{0.0, 0.8, 0.0}));
  gradients.bad_weight = "p1";
  BOOST_TEST(throws_saying<TrainingSpikeException>("the weights are not finite",
                                                   [&] { check_loss(run.guard, 2, &gradients); }));
}

BOOST_AUTO_TEST_CASE(a_non_finite_gradient_is_an_event_whatever_finite_only_says) {
  const SignalOptions lenient{.detector = {.finite_only = false}};
  Warmed run({.loss = lenient, .grad_norm = lenient, .max_grad_norm = 1});
  BOOST_TEST(check_loss(run.guard, not_a_number).events.empty());
  PlainGradients gradients(run.alone, {{1}, {not_a_number}, {not_a_number}});
  const Verdict verdict = check_loss(run.guard, 2, &gradients);
  BOOST_TEST(!verdict.applied);
  BOOST_TEST(verdict.events.at(0).parameters == "p1");
}

BOOST_AUTO_TEST_CASE(the_micro_batch_of_a_nan_is_named_and_the_next_batch_is_clean) {
  Warmed run;
  for (const int bad : {0, 1, 3}) {
    for (int micro = 0; micro < 4; ++micro) run.guard.observe(micro == bad ? not_a_number : 2);
    BOOST_TEST(run.guard.check().events.at(0).micro_batch.value_or(-1) == bad);
    BOOST_TEST(check_loss(run.guard, 2).events.empty());
  }
}

BOOST_AUTO_TEST_CASE(a_scalers_overflows_are_no_event_until_it_is_at_its_floor) {
  Warmed run({.budget = {.in_a_row = 1}});
  const auto overflow = [&](bool can_back_off) {
    PlainGradients gradients(run.alone, {{infinity}});
    run.guard.observe(2);
    return run.guard.check({.gradients = &gradients, .scaler_can_back_off = can_back_off});
  };
  for (int i = 0; i < 3; ++i) {
    const Verdict verdict = overflow(true);
    BOOST_TEST((verdict.overflow && !verdict.applied && !run.guard.is_excluded(verdict.batch)));
  }
  BOOST_TEST(run.reports.empty());
  BOOST_TEST((overflow(false).action == Action::skip));
  BOOST_CHECK_THROW(overflow(false), TrainingSpikeException);
}

BOOST_AUTO_TEST_CASE(a_guard_that_can_only_skip_ends_the_run) {
  for (const auto& [every, words] : {std::pair{1, "budget.in_a_row"}, {2, "budget.share"}}) {
    Warmed run;
    BOOST_TEST(throws_saying<TrainingSpikeException>(words, [&] {
      for (int batch = 0; batch < 200; ++batch) {
        PlainGradients gradients(run.alone, {{batch % every == 0 ? not_a_number : 1}});
        check_loss(run.guard, 2, &gradients);
        BOOST_TEST(!run.reports.empty());
      }
    }));
  }
}

BOOST_AUTO_TEST_CASE(a_retry_decides_nothing_until_the_second_attempt) {
  run_ranks(2, [](Communicator& communicator) {
    Guard guard(communicator, quietly());
    const auto attempt = [&](bool fails, const Attempt& how) {
      guard.observe(fails && communicator.rank() == 1 ? not_a_number : 2);
      return guard.check(how);
    };
    BOOST_TEST(attempt(true, {.can_retry = true}).retry);
    BOOST_TEST((guard.position().batch == 0 && !guard.is_excluded(0)));
    const Verdict passed = attempt(false, {});
    BOOST_TEST((passed.applied && passed.events.at(0).transient && !guard.is_excluded(0)));
    BOOST_TEST(passed.events[0].ranks == std::vector{1});

    BOOST_TEST(attempt(true, {.can_retry = true}).retry);
    const Verdict failed = attempt(true, {.origin = communicator.rank() == 1 ? "a log" : ""});
    BOOST_TEST((!failed.applied && failed.events.size() == 1 && guard.is_excluded(1)));
    BOOST_TEST(failed.events[0].origin == "a log");
  });
}

BOOST_AUTO_TEST_CASE(each_signal_has_its_own_direction_and_action) {
  SingleProcess alone;
  const SignalOptions accuracy{.detector = {.mode = Mode::max}, .on_spike = Action::observe};
  Guard guard(alone, quietly({.signals = {{"accuracy", accuracy}}}));
  const auto check = [&](double value) {
    guard.observe("accuracy", value);
    return check_loss(guard, 2);
  };
  for (int batch = 0; batch < 60; ++batch) check(0.8 + (jitter(batch) / 5));
  const Verdict verdict = check(0.1);
  BOOST_TEST((verdict.applied && verdict.events.at(0).signal == "accuracy"));
  BOOST_TEST(check(1).events.empty());
  BOOST_TEST(throws_saying<InputError>("\"recall\"", [&] { guard.observe("recall", 1); }));
  BOOST_TEST(throws_saying<InputError>("weight", [&] { guard.observe(2, -1); }));
}

BOOST_AUTO_TEST_CASE(a_lasting_level_is_noticed_and_then_accepted) {
  Warmed run;
  int late_events = 0;
  for (int batch = 0; batch < 40; ++batch) {
    PlainGradients gradients(run.alone, {{5 + jitter(batch)}});
    const Verdict verdict = check_loss(run.guard, 2 + jitter(batch), &gradients);
    BOOST_TEST(verdict.applied);
    if (batch >= 20) late_events += static_cast<int>(verdict.events.size());
  }
  BOOST_TEST(run.reports.find("the level is accepted") != std::string::npos);
  BOOST_TEST(late_events == 0);
}

BOOST_AUTO_TEST_CASE(a_forgotten_backward_pass_is_pointed_out_once) {
  SingleProcess alone;
  std::string reports;
  Guard guard(alone, quietly({}, &reports));
  PlainGradients none(alone, {{}});
  for (int batch = 0; batch < 30; ++batch) check_loss(guard, 2, &none);
  BOOST_TEST((reports.starts_with("10 steps had no") && std::ranges::count(reports, '\n') == 1));
}

BOOST_AUTO_TEST_CASE(switched_off_it_still_averages_and_clips) {
  run_ranks(2, [](Communicator& communicator) {
    Guard guard(communicator, quietly({.max_grad_norm = 1, .enabled = false}));
    PlainGradients gradients(communicator, {{2.0 + (4 * communicator.rank())}});
    const Verdict verdict = check_loss(guard, not_a_number, &gradients);
    BOOST_TEST((verdict.applied && verdict.events.empty() && verdict.grad_norm == 4));
    BOOST_CHECK_CLOSE(gradients.values[0][0], 1, 1e-3);
  });
}

BOOST_AUTO_TEST_CASE(switched_off_it_still_drops_a_scalers_overflow) {
  run_ranks(2, [](Communicator& communicator) {
    Guard guard(communicator, quietly({.enabled = false}));
    PlainGradients gradients(communicator, {{communicator.rank() == 1 ? infinity : 1}});
    guard.observe(2);
    const Verdict verdict = guard.check({.gradients = &gradients, .scaler_can_back_off = true});
    BOOST_TEST((verdict.overflow && !verdict.applied && verdict.events.empty()));
  });
}

BOOST_AUTO_TEST_CASE(an_action_that_does_not_fit_is_refused_by_name) {
  SingleProcess alone;
  const std::vector<std::pair<GuardOptions, std::string>> cases{
      {{.loss = {.on_spike = Action::clip}}, "loss.on_spike is clip"},
      {{.grad_norm = {.on_drift = Action::skip}}, "grad_norm.on_drift is skip"},
      {{.signals = {{"loss", {}}}}, "named \"loss\""},
      {{.on_non_finite_gradient = Action::observe}, "on_non_finite_gradient is observe"},
      {{.max_grad_norm = not_a_number}, "max_grad_norm"},
      {{.budget = {.share = 0}}, "budget.share is 0"},
      {{.rollback = {.lr_scale = 2}}, "rollback.lr_scale is 2"}};
  for (const auto& each : cases) {
    BOOST_TEST(throws_saying<InputError>(each.second, [&] { Guard(alone, each.first); }));
  }
}

BOOST_AUTO_TEST_SUITE_END()
