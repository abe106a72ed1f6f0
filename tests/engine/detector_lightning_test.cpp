// Lightning's rule. tests/python holds it against Lightning itself.

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/simulation.hpp"
#include "support/curves.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(detector_lightning)

using Steps = std::vector<std::size_t>;

/// The steps with an event, where `rank` has the losses and the others have `others`.
Steps flagged_steps(const DetectorOptions& options, const testing::Curve& losses, int rank = 0,
                    int ranks = 1, const testing::Curve& others = {}) {
  GuardOptions guard;
  guard.loss = {.detector = options, .on_spike = Action::raise};
  SimulatedJob job(guard, ranks);
  Steps steps;
  for (std::size_t step = 0; step < losses.size(); ++step) {
    for (int each = 0; each < ranks; ++each) {
      job.observe(each, loss_signal, (each == rank ? losses : others)[step]);
    }
    if (!job.check().events.empty()) steps.push_back(step);
  }
  return steps;
}

BOOST_AUTO_TEST_CASE(both_rules_pass_the_24_cases_of_a_falling_loss) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const testing::Curve falling =
      testing::make_curve(9, 0, [](double step, double) { return 1 / (step + 1); });
  for (DetectorOptions options : {DetectorOptions::lightning(), DetectorOptions{.warmup = 4}}) {
    for (const auto& [rank, ranks] : {std::pair{0, 1}, std::pair{0, 2}, std::pair{1, 2}}) {
      for (const double value : {3.0, infinity, -infinity, std::nan("")}) {
        for (const bool finite_only : {true, false}) {
          options.finite_only = finite_only;
          testing::Curve losses = falling;
          losses[4] = value;
          const Steps expected = finite_only || value > 0 ? Steps{4} : Steps{};
          BOOST_TEST(flagged_steps(options, losses, rank, ranks, falling) == expected,
                     value << " on rank " << rank << " of " << ranks);
        }
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(a_value_must_be_worse_than_the_last_and_far_from_the_mean) {
  DetectorOptions options = DetectorOptions::lightning();
  BOOST_TEST(flagged_steps(options, {2.5, 5}).empty());
  BOOST_TEST(flagged_steps(options, {1, 3, 3, 2.9}) == Steps({1, 2}));
  options.atol = 5;
  BOOST_TEST(flagged_steps(options, {1, 3, 7}) == Steps({2}));
  options = {.window = 2, .warmup = 3, .rtol = 1, .rule = Rule::lightning};
  BOOST_TEST(flagged_steps(options, {100, 1, 1, 2}) == Steps({3}));
  BOOST_TEST(flagged_steps(options, {1, 1, 100, 100}).empty());
  options = {.warmup = 1, .mode = Mode::max, .rule = Rule::lightning};
  BOOST_TEST(flagged_steps(options, {1, 2, 2, 1.9, 3}) == Steps({3}));
}

// A file of recorded cases, one a line: {"options": {...}, "losses": [...], "raised_at": [...]}.
const char* recorded_cases() { return std::getenv("SPIKEGUARD_LIGHTNING_CASES"); }

BOOST_AUTO_TEST_CASE(the_preset_agrees_with_recorded_cases,
                     *boost::unit_test::precondition([](auto) {
                       return recorded_cases() != nullptr;
                     })) {
  std::ifstream file(recorded_cases());
  int cases = 0;
  for (std::string line; std::getline(file, line); ++cases) {
    const Json recorded = parse_json(line, "a recorded case");
    DetectorOptions options = DetectorOptions::lightning();
    read_detector_options(Fields(recorded.at("options")), options);
    testing::Curve losses;
    for (const Json& loss : recorded.at("losses")) losses.push_back(number_from_json(loss));

    const auto expected = recorded.at("raised_at").get<Steps>();
    Steps alone;
    for (const auto& [step, kind] : testing::events_in(losses, options)) alone.push_back(step);
    BOOST_TEST(alone == expected, "the detector, in line " << cases + 1);
    BOOST_TEST(flagged_steps(options, losses) == expected, "the guard, in line " << cases + 1);
  }
  BOOST_TEST(cases > 0);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
