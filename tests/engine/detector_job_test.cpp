// The default settings under the guard's own scoring and policy, on few and many ranks.

#include <cmath>
#include <random>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detail/simulation.hpp"
#include "support/curves.hpp"
#include "support/rank_trial.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(detector_in_a_job)

using testing::RankTrial;
using testing::run_rank_trial;

/// One rank's loss: a level of 3 with some noise, and now and then a hard batch.
double one_ranks_loss(std::size_t, std::mt19937_64& random) {
  return std::normal_distribution(3.0, 0.25)(random) + (random() % 1000 == 0 ? 2 : 0);
}

/// Runs a job whose ranks draw their losses from `shape`, and counts each action.
std::map<Action, int> actions_in(int ranks, int steps,
                                 const std::function<double(int step, double noise)>& shape) {
  SimulatedJob job({}, ranks);
  std::mt19937_64 random(0);
  std::normal_distribution<double> normal;
  std::map<Action, int> actions;
  for (int step = 0; step < steps; ++step) {
    for (int rank = 0; rank < ranks; ++rank) {
      job.observe(rank, loss_signal, shape(step, normal(random)));
    }
    const Verdict verdict = job.check();
    if (!verdict.events.empty()) ++actions[verdict.action];
  }
  return actions;
}

BOOST_AUTO_TEST_CASE(no_healthy_curve_raises_with_or_without_a_level_shift) {
  for (const auto& [name, curve] : testing::healthy_curves(1500, 3)) {
    for (const double shift : {0.0, 0.03, 0.1, 0.3, 1.0, 6.0}) {
      auto actions = actions_in(1, 1500, [&values = curve, shift](int step, double) {
        return values[step] + (step >= 600 ? shift : 0);
      });
      BOOST_TEST(actions[Action::raise] == 0, name << " shifted by " << shift);
      BOOST_TEST(actions[Action::skip] <= 12, name << " shifted by " << shift);
    }
  }
}

BOOST_AUTO_TEST_CASE(false_alarms_do_not_grow_with_the_rank_count) {
  for (const auto& [ranks, steps] : {std::pair{64, 3000}, std::pair{4096, 100}}) {
    BOOST_TEST(run_rank_trial(steps, one_ranks_loss, ranks).false_alarms <= steps / 1000);
  }
}

BOOST_AUTO_TEST_CASE(a_fault_on_one_rank_of_1024_is_caught_and_attributed) {
  const RankTrial trial = run_rank_trial(1300, one_ranks_loss, 1024, {.factor = 4});
  BOOST_TEST(trial.faults == 10);
  BOOST_TEST(trial.caught >= 9);
  BOOST_TEST(trial.false_alarms <= 1);
}

BOOST_AUTO_TEST_CASE(many_ranks_see_a_shared_fault_that_one_cannot) {
  BOOST_TEST(run_rank_trial(1300, one_ranks_loss, 1, {.factor = 1.25, .shared = true}).caught <= 2);
  BOOST_TEST(run_rank_trial(1300, one_ranks_loss, 64, {.factor = 1.25, .shared = true}).caught ==
             10);
}

BOOST_AUTO_TEST_CASE(ranks_do_not_each_discover_a_shared_change) {
  auto actions = actions_in(
      256, 500, [](int step, double noise) { return (step < 300 ? 1 : 10) * (1 + 0.1 * noise); });
  BOOST_TEST(actions[Action::skip] == 3);
  BOOST_TEST(actions[Action::observe] == 1);

  actions = actions_in(256, 600, [](int step, double noise) {
    return 1 + 0.01 * noise + std::max(step - 300, 0) / 1000.0;
  });
  BOOST_TEST(actions[Action::skip] == 0);
  BOOST_TEST((actions[Action::observe] > 0 && actions[Action::observe] <= 10));
}

BOOST_AUTO_TEST_CASE(losses_that_are_mostly_zero_or_cross_it_do_not_stop_many_ranks) {
  const auto sparse = [](int, double noise) { return noise > 2.3 ? noise : 0; };
  const auto centred = [](int, double noise) { return noise; };
  for (auto actions : {actions_in(256, 1000, sparse), actions_in(256, 1000, centred)}) {
    BOOST_TEST(actions[Action::raise] == 0);
    BOOST_TEST(actions[Action::skip] <= 3);
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
