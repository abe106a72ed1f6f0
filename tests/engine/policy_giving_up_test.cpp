// What a run that gave up does at its restart. docs/policy.md has the rules.

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/policy_trials.hpp"

BOOST_AUTO_TEST_SUITE(policy_giving_up)

using namespace spikeguard;
using namespace spikeguard::test;

BOOST_AUTO_TEST_CASE(a_requeued_run_gives_up_at_the_same_batch_until_it_is_mended) {
  for (const int every : {1, 2}) {
    for (const double fault : {not_a_number, 1e6}) {
      const ScratchFolder folder;
      ToyRun run{.options = {.directory = folder.path()}, .steps = 300};
      run.trouble = [=](std::int64_t batch, int, const Trained&) {
        return batch >= 30 && batch % every == 0 ? fault : 0;
      };
      BOOST_TEST(throws_saying<TrainingSpikeException>("spikeguard include", [&] { run.run(); }));
      const auto lines = exclusions_of(run).lines().size();
      for (int restart = 0; restart < 3; ++restart) {
        BOOST_CHECK_THROW(run.run(), TrainingSpikeException);
        BOOST_TEST(exclusions_of(run).lines().size() == lines);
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
    BOOST_TEST(exclusions_of(run).lines().size() == 3U);
  }
}

BOOST_AUTO_TEST_SUITE_END()
