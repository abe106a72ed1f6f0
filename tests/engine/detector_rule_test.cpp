// What the default rule flags, and what it lets pass.

#include <algorithm>
#include <cmath>
#include <limits>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detector.hpp"
#include "support/curves.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(detector_rule)

using enum EventKind;
using testing::Curve;
using testing::CurveEvents;
using testing::detector_after;
using testing::events_in;
using testing::make_curve;
using testing::noisy_level;

constexpr double endless = std::numeric_limits<double>::infinity();

BOOST_AUTO_TEST_CASE(healthy_curves_of_every_kind_are_quiet) {
  std::map<std::string, std::size_t> alarms;
  for (unsigned seed = 0; seed < 10; ++seed) {
    for (const auto& [name, curve] : testing::healthy_curves(5000, seed)) {
      alarms[name] += events_in(curve).size();
    }
  }
  // 4 per 10,000 steps.
  for (const auto& [name, count] : alarms) BOOST_TEST(count <= 20U, name << ": " << count);
}

BOOST_AUTO_TEST_CASE(a_spike_of_four_ordinary_peaks_is_caught_on_every_kind) {
  for (const auto& [name, curve] : testing::healthy_curves(3000, 1)) {
    Detector detector;
    int missed = 0;
    for (std::size_t step = 0; step < 2900; ++step) {
      if (step >= 100 && step % 25 == 0) {
        Curve jumps;
        for (std::size_t near = step - 50; near < step + 100; ++near) {
          jumps.push_back(std::abs(curve[near + 1] - curve[near]) / std::sqrt(2));
        }
        std::ranges::sort(jumps, std::greater());
        const double peak = std::max(jumps[1], 0.02 * std::abs(curve[step]));
        if (detector.judge(curve[step] + 4 * peak).event != spike) ++missed;
      }
      detector.update(curve[step]);
    }
    BOOST_TEST(missed <= 5, name << ": " << missed << " of 112 missed");
  }
}

BOOST_AUTO_TEST_CASE(the_threshold_counts_standard_deviations_of_normal_noise) {
  const Detector detector = detector_after(noisy_level(5000, 0, 1), {.threshold = 10});
  const Judgement judgement = detector.judge(20);
  BOOST_TEST(std::abs(judgement.expected) < 1);
  BOOST_TEST(std::abs(judgement.limit - judgement.expected - 10.5) < 1);
  BOOST_TEST(std::abs(judgement.score - 19) < 2);
}

BOOST_AUTO_TEST_CASE(a_doubling_is_flagged_and_so_is_a_negative_loss_that_rises) {
  for (const auto& [level, value] : {std::pair{2.5, 5.0}, std::pair{-5.0, -1.0}}) {
    for (const std::size_t steps : {4, 20, 500}) {
      BOOST_CHECK(detector_after(noisy_level(steps, level, 0.02)).judge(value).event == spike);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_huge_value_of_either_sign_does_not_hide_the_next_spike) {
  for (const double huge : {1e12, 1.7e308, -1e12, -1.7e308}) {
    for (const std::size_t step : {4, 30, 600}) {
      Curve curve = noisy_level(700, 2, 0.05);
      curve[step] = huge;
      curve[step + 3] = 8;
      CurveEvents expected{{step + 3, spike}};
      if (huge > 0) expected[step] = spike;
      BOOST_CHECK(events_in(curve) == expected);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_bad_batch_that_keeps_coming_is_flagged_each_time) {
  Curve curve = noisy_level(1000, 2.5, 0.05);
  CurveEvents expected;
  for (std::size_t step = 200; step < curve.size(); step += 20) {
    curve[step] = 6;
    expected[step] = spike;
  }
  BOOST_CHECK(events_in(curve) == expected);
}

BOOST_AUTO_TEST_CASE(a_new_level_with_new_noise_is_noticed_and_then_accepted) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const Curve curve = make_curve(3000, seed, [](double step, double noise) {
      return (step < 2000 ? 1 : 5) * (1 + 0.1 * noise);
    });
    const CurveEvents expected{{2000, spike}, {2001, spike}, {2002, spike}, {2003, level_shift}};
    BOOST_CHECK(events_in(curve) == expected);
    BOOST_TEST(detector_after({curve.begin(), curve.begin() + 2003}).judge(5).age == 3);
    BOOST_CHECK(detector_after({curve.begin(), curve.begin() + 2004}).judge(50).event == spike);
  }
}

BOOST_AUTO_TEST_CASE(a_step_down_is_silent_and_costs_no_sensitivity) {
  Curve curve = make_curve(
      600, 0, [](double step, double noise) { return (step < 500 ? 1.1 : 0.4) + 0.02 * noise; });
  curve[510] = 0.62;
  BOOST_CHECK(events_in(curve) == CurveEvents({{510, spike}}));
}

BOOST_AUTO_TEST_CASE(growth_of_one_percent_a_step_is_a_drift) {
  for (const double deviation : {0.0, 0.002, 0.02}) {
    const Curve curve = make_curve(700, 0, [=](double step, double noise) {
      return 2 * std::pow(1.01, std::max(step - 500, 0.0)) * (1 + deviation * noise);
    });
    const CurveEvents events = events_in(curve);
    BOOST_REQUIRE(!events.empty());
    BOOST_TEST((events.begin()->first > 500 && events.begin()->first < 520));
    BOOST_TEST(events.size() <= 20U);
    for (const auto& [step, kind] : events) BOOST_CHECK(kind == drift);
  }
}

BOOST_AUTO_TEST_CASE(a_slow_drift_says_about_when_it_began) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const Curve curve = make_curve(1400, seed, [](double step, double noise) {
      return 3 + 0.05 * noise + std::max(step - 1000, 0.0) / 500;
    });
    const auto [step, kind] = *events_in(curve).lower_bound(900);
    BOOST_CHECK(kind == drift);
    const auto at = static_cast<std::ptrdiff_t>(step);
    const auto judgement = detector_after({curve.begin(), curve.begin() + at}).judge(curve[step]);
    BOOST_TEST(std::abs(at - judgement.age - 1000) <= 50);
    BOOST_TEST(std::abs(judgement.expected - 3) < 0.1);
    BOOST_TEST(std::abs(judgement.limit - judgement.expected - 0.2) < 0.1);
  }
}

BOOST_AUTO_TEST_CASE(non_finite_values_count_from_the_first_step_and_teach_nothing) {
  for (const std::size_t steps : {0, 2, 100}) {
    for (const bool finite_only : {true, false}) {
      const Detector before =
          detector_after(noisy_level(steps, 2, 0.1), {.finite_only = finite_only});
      Detector detector = before;
      const auto unless_passed = finite_only ? std::optional(non_finite) : std::nullopt;
      BOOST_CHECK(detector.update(std::nan("")).event == unless_passed);
      BOOST_CHECK(detector.update(-endless).event == unless_passed);
      BOOST_CHECK(detector.update(endless).event == (finite_only ? non_finite : spike));
      BOOST_CHECK(detector == before);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_cold_start_catches_a_gross_fifth_value_and_seldom_cries_wolf) {
  std::size_t alarms = 0;
  int starts = 0;
  for (unsigned seed = 0; seed < 100; ++seed) {
    for (const auto& [name, curve] : testing::healthy_curves(40, seed)) {
      ++starts;
      alarms += events_in(curve).size();
      const Detector detector = detector_after({curve.begin(), curve.begin() + 4});
      const double gross = 10 * std::max(std::ranges::max(curve), -std::ranges::min(curve));
      BOOST_TEST(detector.judge(2 * gross).event.has_value(), name << ", seed " << seed);
    }
  }
  BOOST_TEST(static_cast<double>(alarms) < 0.03 * starts);
}

BOOST_AUTO_TEST_CASE(a_wild_value_during_warmup_leaves_no_mark) {
  for (const int warmup : {4, 50}) {
    for (const double wild : {1e12, -1e12, 30.0}) {
      for (int step = 0; step < warmup; ++step) {
        Curve curve = noisy_level(200, 2, 0.05);
        curve[step] = wild;
        curve[warmup] = 8;
        const CurveEvents expected{{warmup, spike}};
        BOOST_TEST((events_in(curve, {.warmup = warmup}) == expected), wild << " at " << step);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(a_wild_start_is_forgotten_within_thirty_values) {
  Curve curve = noisy_level(200, 2, 0.05);
  curve[0] = curve[2] = 1e12;
  curve[30] = 8;
  BOOST_CHECK(events_in(curve) == CurveEvents({{30, spike}}));
}

BOOST_AUTO_TEST_CASE(the_warmup_is_as_long_as_asked) {
  for (const int warmup : {1, 2, 4, 9}) {
    Detector detector({.warmup = warmup});
    for (int step = 0; step < warmup; ++step) {
      BOOST_TEST(!detector.judge(1e6).event);
      BOOST_TEST(detector.update(2).limit == endless);
    }
    BOOST_CHECK(detector.judge(1e6).event == spike);
  }
}

BOOST_AUTO_TEST_CASE(a_constant_series_is_quiet_and_still_guarded) {
  for (const double level : {0.0, 0.1, -7.0, 1e-30}) {
    Curve curve(2000, level);
    BOOST_TEST(events_in(curve).empty());
    const Judgement judgement = detector_after(curve).judge(level);
    BOOST_TEST((std::isfinite(judgement.limit) && judgement.score < 1e-9));
    curve[1500] = level + 1;
    BOOST_CHECK(events_in(curve) == CurveEvents({{1500, spike}}));
  }
}

BOOST_AUTO_TEST_CASE(a_loss_that_is_mostly_zero_soon_learns_its_size) {
  Curve curve(3000, 0);
  for (std::size_t step = 150; step < curve.size(); step += 50) curve[step] = 1e-4;
  const CurveEvents events = events_in(curve);
  BOOST_REQUIRE(events.contains(150));
  BOOST_TEST(events.rbegin()->first < 1000U);
}

BOOST_AUTO_TEST_CASE(tolerances_set_the_least_margin) {
  const Curve curve = noisy_level(500, 100, 0.01);
  const auto margin = [&](const DetectorOptions& options) {
    const Judgement judgement = detector_after(curve, options).judge(100);
    return judgement.limit - judgement.expected;
  };
  BOOST_TEST(std::abs(margin({}) - 4) < 0.01);
  BOOST_TEST(std::abs(margin({.atol = 7}) - 7) < 0.01);
  BOOST_TEST(std::abs(margin({.rtol = 0.5}) - 50) < 0.01);
  BOOST_TEST(std::abs(margin({.rtol = 0}) - 0.06) < 0.015);
}

BOOST_AUTO_TEST_CASE(noise_is_forgotten_one_window_later) {
  for (const int window : {16, 100, 1024}) {
    Detector detector = detector_after(noisy_level(5000, 0, 1000), {.window = window});
    const Curve calm = noisy_level(64 + static_cast<std::size_t>(window) * 9 / 8, 0, 1);
    for (std::size_t step = 0; step < calm.size(); ++step) {
      if (step == calm.size() / 8) BOOST_TEST(!detector.judge(100).event);
      detector.update(calm[step]);
    }
    BOOST_CHECK(detector.judge(15).event == spike);
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
