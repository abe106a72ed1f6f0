// What the user is told, with `watch` and without. docs/policy.md has the rules.

#include <cmath>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/policy_trials.hpp"

BOOST_AUTO_TEST_SUITE(policy_messages)

using namespace spikeguard;
using namespace spikeguard::test;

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

BOOST_AUTO_TEST_SUITE_END()
