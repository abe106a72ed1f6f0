// A run that tallies must be the run that does not.

#include <limits>
#include <map>
#include <random>

#include <fmt/format.h>
#include <boost/test/unit_test.hpp>

#include "engine/support/toy_learner.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(tallies)

using namespace test;

struct TalliedRun {
  /// All that each rank has decided, learnt and trained.
  std::map<int, std::string> traces;
  int steps_ahead = 0;
  std::size_t collectives = 0;
};

TalliedRun run_toy(ToyLearner::Setup setup, int ranks, const std::function<bool(int)>& tallies) {
  TalliedRun run;
  run.collectives = run_ranks(ranks, [&](Communicator& communicator) {
    ToyLearner::Setup own = setup;
    own.tallies = tallies(communicator.rank());
    ToyLearner learner(communicator, own);
    std::string& trace = run.traces[communicator.rank()];
    try {
      learner.go();
    } catch (const TrainingSpikeException& raised) {
      trace = raised.what();
    }
    for (const Verdict& each : learner.verdicts) {
      trace += fmt::format("{} {} {} {} {} {}\n", each.batch, each.applied, each.events.size(),
                           each.loss, each.grad_norm, each.lr_scale);
    }
    trace += fmt::format("{} {}\n", learner.weights[0], learner.weights[1]);
    trace += learner.told + learner.learnt();
    run.steps_ahead += learner.steps_ahead;
  });
  return run;
}

BOOST_AUTO_TEST_CASE(a_healthy_run_steps_ahead_and_makes_no_further_collective) {
  const ToyLearner::Setup setup{.options = {.max_grad_norm = 0.5}};
  for (const int ranks : {1, 3}) {
    const TalliedRun plain = run_toy(setup, ranks, [](int) { return false; });
    const TalliedRun tallied = run_toy(setup, ranks, [](int) { return true; });
    BOOST_TEST(tallied.collectives == plain.collectives);
    // On several ranks the toy's gradients are yet to be averaged.
    BOOST_TEST(tallied.steps_ahead == (ranks == 1 ? setup.batches : 0));
  }
}

BOOST_AUTO_TEST_CASE(under_any_faults_and_options_no_bit_depends_on_which_ranks_tally) {
  int steps_ahead = 0;
  for (int seed = 0; seed < 60; ++seed) {
    BOOST_TEST_CONTEXT("seed " << seed) {
      std::mt19937 random(seed);
      const auto below = [&](int end) { return static_cast<int>(random() % end); };
      const int ranks = below(2) == 0 ? 1 : 2 + below(2);
      ToyLearner::Setup setup{.rows = 3 + below(7), .per_sample = below(2) == 0};
      setup.options.recover = below(2) == 0;
      setup.options.watch = below(8) == 0;
      setup.in_place = below(3) == 0;
      setup.is_a_trainer = setup.in_place && below(2) == 0;
      if (below(2) == 0) setup.options.max_grad_norm = 0.5;
      if (below(3) == 0) setup.options.loss.detector.threshold = 1.5;
      if (below(3) == 0) setup.options.grad_norm.on_spike = Action::clip;
      // From values that barely show to those that nothing can hold.
      std::map<std::int64_t, double> shifts;
      for (int i = 0; i < 12; ++i) {
        shifts[below(120 * ranks * static_cast<int>(setup.rows))] =
            i == 0 ? std::numeric_limits<double>::quiet_NaN() : std::pow(1.3, below(i * i));
      }
      setup.spoil = [&](ToyLearner::Point& point, std::int64_t /*batch*/) {
        if (shifts.contains(point.index)) point.y += shifts.at(point.index);
      };
      setup.rate = [from = 40 + below(120), hot = 1 + below(3)](std::int64_t step) {
        return step < from ? 0.05 : hot;
      };
      const TalliedRun plain = run_toy(setup, ranks, [](int) { return false; });
      const TalliedRun tallied =
          run_toy(setup, ranks, [&](int rank) { return rank == 0 || seed % 2 == 0; });
      for (int rank = 0; rank < ranks; ++rank) {
        BOOST_TEST(tallied.traces.at(rank) == plain.traces.at(rank));
      }
      steps_ahead += tallied.steps_ahead;
    }
  }
  BOOST_TEST(steps_ahead > 1000);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
