#include <boost/test/unit_test.hpp>

#include "training/learner.hpp"

BOOST_AUTO_TEST_SUITE(spike_cases)

using namespace spikeguard;
using namespace spikeguard::test;

// The losses are 1/1 to 1/9, and one rank's fifth is replaced. Returns where this rank raised.
std::vector<std::int64_t> raised_at(const GuardOptions& options, int culprit, float value) {
  Learner learner;
  TorchGuard guard(learner.net, learner.optimizer, job(), quietly(options));
  std::vector<std::int64_t> batches;
  for (int index = 0; index < 9; ++index) {
    const bool replaced = index == 4 && job().rank() == culprit;
    try {
      guard.step(at::scalar_tensor(replaced ? value : 1.0 / (index + 1)));
    } catch (const TrainingSpikeException& raised) {
      batches.push_back(raised.verdict().batch);
    }
  }
  return batches;
}

BOOST_AUTO_TEST_CASE(every_rank_raises_at_the_replaced_loss_and_nowhere_else) {
  GuardOptions adaptive{.loss = {.detector = {.warmup = 4}}};
  adaptive.set_on_spike(Action::raise);
  for (GuardOptions options : {GuardOptions::lightning(), adaptive}) {
    for (int culprit = 0; culprit < job().size(); ++culprit) {
      for (const float value : {3.0F, inf32, -inf32, nan32}) {
        for (const bool finite_only : {true, false}) {
          BOOST_TEST_INFO("rule " << static_cast<int>(options.loss.detector.rule) << ", rank "
                                  << culprit << ", " << value << ", finite_only " << finite_only);
          options.loss.detector.finite_only = finite_only;
          const bool raises = value == 3 || value == inf32 || finite_only;
          BOOST_TEST(raised_at(options, culprit, value) ==
                     std::vector<std::int64_t>(raises ? 1 : 0, 4));
        }
      }
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
