// What a detector costs, and what becomes of it, over a very long run.

#include <cstddef>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detector.hpp"
#include "support/counted_allocations.hpp"
#include "support/curves.hpp"

namespace spikeguard {

BOOST_AUTO_TEST_CASE(no_value_allocates_whatever_the_event) {
  const testing::Curve curve = testing::eventful_curve(0);
  for (const DetectorOptions& options :
       {DetectorOptions{}, DetectorOptions{.window = 2}, DetectorOptions::lightning()}) {
    const long at_first = testing::allocations;
    Detector detector(options);
    const long when_built = testing::allocations;
    for (const double value : curve) detector.update(value);
    const long at_last = testing::allocations;
    BOOST_TEST(when_built > at_first, "the count must see allocations");
    BOOST_TEST(at_last == when_built);
  }
}

BOOST_AUTO_TEST_CASE(the_state_does_not_grow_with_the_window) {
  const testing::Curve curve = testing::noisy_level(200'000, 3, 0.1);
  BOOST_TEST(testing::detector_after(curve, {.window = 50'000}).save().size() < 3000U);
}

// The curve repeats after a whole number of windows, so without drift its judgements do too.
BOOST_AUTO_TEST_CASE(a_very_long_run_judges_as_it_did_at_first) {
  testing::Curve lap = testing::noisy_level(4096, 1e8, 1);
  lap[1000] = 1e30;
  Detector detector({.rtol = 0});
  const auto run_lap = [&] {
    double limits = 0;
    int events = 0;
    for (const double value : lap) {
      const Judgement judgement = detector.update(value);
      limits += judgement.limit - 1e8;
      if (judgement.event) ++events;
    }
    return std::pair(limits, events);
  };
  for (int settling = 0; settling < 40; ++settling) run_lap();
  const auto early = run_lap();
  for (std::size_t step = 0; step < SPIKEGUARD_LONG_RUN; step += lap.size()) run_lap();
  const auto late = run_lap();
  // All that is left is the widening for few values, which fades as 4 / n.
  BOOST_TEST(late.first == early.first, boost::test_tools::tolerance(5e-5));
  BOOST_TEST(late.second == 1);
}

}  // namespace spikeguard
