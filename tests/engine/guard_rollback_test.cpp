#include <algorithm>
#include <cmath>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "engine/support/policy_trials.hpp"

BOOST_AUTO_TEST_SUITE(guard_rollback)

using namespace spikeguard;
using namespace spikeguard::test;

BOOST_AUTO_TEST_CASE(damage_is_rolled_back_with_a_cut_in_the_learning_rate) {
  const ScratchFolder folder;
  ToyRun run{
      .options = {.directory = folder.path(), .rollback = {.lr_scale = 0.5, .lr_batches = 5}}};
  run.trouble = [](std::int64_t, int, const Trained& model) {
    return has_trained(model, 50) ? 3 : 0;
  };
  run.run();
  BOOST_TEST(says(run, "back to batch 40, and batches 43-54 are excluded"));
  BOOST_TEST((has_trained(run.trained, 42) && !has_trained(run.trained, 50)));
  BOOST_TEST((run.lr_scales[42] == 1 && run.lr_scales[59] == 0.5 && run.lr_scales[60] == 1));
}

BOOST_AUTO_TEST_CASE(a_level_that_outlasts_a_rollback_is_accepted) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path()}};
  run.trouble = [](std::int64_t batch, int, const Trained&) { return batch >= 50 ? 3 : 0; };
  BOOST_TEST(run.run());
  BOOST_TEST((says(run, "attempt 1") && !says(run, "attempt 2") && says(run, "from the data")));
}

BOOST_AUTO_TEST_CASE(damage_right_after_a_rollback_is_not_blamed_on_the_data) {
  for (const std::int64_t last_bad : {55, 999}) {
    const ScratchFolder folder;
    ToyRun run{.options = {.directory = folder.path(), .rollback = {.lookback = 0}}};
    run.trouble = [=](std::int64_t, int, const Trained& model) {
      const auto bad = std::ranges::lower_bound(model, 50);
      return bad != model.end() && *bad <= last_bad ? 30 : 0;
    };
    if (last_bad == 999) {
      BOOST_TEST(throws_saying<TrainingSpikeException>("max_attempts", [&] { run.run(); }));
    } else {
      BOOST_TEST((run.run() && run.trouble(0, 0, run.trained) == 0));
    }
    BOOST_TEST((says(run, "attempt 2") && !says(run, "from the data")));
  }
}

BOOST_AUTO_TEST_CASE(a_staircase_of_levels_in_the_data_never_raises) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path(), .budget = {.share = 1}}};
  run.trouble = [](std::int64_t batch, int, const Trained&) {
    return std::pow(4, std::clamp<std::int64_t>((batch - 32) / 18, 0, 6));
  };
  BOOST_TEST((run.run() && says(run, "from the data")));
}

BOOST_AUTO_TEST_CASE(trouble_that_keeps_returning_tries_older_checkpoints_and_then_stops) {
  const ScratchFolder folder;
  ToyRun run{.options = {.directory = folder.path(), .rollback = {.lookback = 1}}};
  run.options.set_on_spike(Action::rollback);
  run.trouble = [](std::int64_t batch, int, const Trained&) {
    return batch >= 53 && batch % 3 == 2 ? not_a_number : 0;
  };
  // The count of attempts is in the file, so dying between them gains the run nothing.
  for (const std::int64_t death : {55, 58}) {
    run.dies_at = death;
    run.run();
  }
  for (int restart = 0; restart < 2; ++restart) {
    BOOST_TEST(throws_saying<TrainingSpikeException>("rollback.max_attempts", [&] { run.run(); }));
  }
  BOOST_TEST(says(run, "attempt 1: back to batch 50"));
  BOOST_TEST(says(run, "attempt 2: back to batch 40"));
  BOOST_TEST((says(run, "attempt 3") && !says(run, "attempt 4")));
}

BOOST_AUTO_TEST_SUITE_END()
