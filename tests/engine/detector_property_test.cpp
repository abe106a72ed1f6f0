// What holds for any input: symmetries, the meaning of a judgement, and the saved state.

#include <array>
#include <cmath>
#include <limits>
#include <random>
#include <string>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detector.hpp"
#include "spikeguard/errors.hpp"
#include "support/curves.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(detector_properties)

using testing::Curve;
using testing::detector_after;
using testing::eventful_curve;
using testing::events_in;

Curve scaled(Curve curve, double factor) {
  for (double& value : curve) value *= factor;
  return curve;
}

template <class Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no refusal";
}

BOOST_AUTO_TEST_CASE(scale_changes_no_verdict_and_max_mirrors_min) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    auto curves = testing::healthy_curves(900, seed);
    curves["eventful"] = eventful_curve(seed);
    for (auto& [name, curve] : curves) {
      curve[50] += 20;
      const auto events = events_in(curve);
      BOOST_TEST(events.contains(50), name);
      for (const double factor : {1e-100, 1e-8, 1e8, 1e100}) {
        BOOST_TEST((events_in(scaled(curve, factor)) == events), name << " times " << factor);
      }
      BOOST_TEST((events_in(scaled(curve, -1), {.mode = Mode::max}) == events), name);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_large_offset_costs_no_precision) {
  Curve curve = testing::noisy_level(3000, 0, 1);
  const Judgement plain = detector_after(curve).judge(0);
  for (double& value : curve) value += 1e5;
  const Judgement shifted = detector_after(curve, {.rtol = 0}).judge(1e5);
  BOOST_TEST(std::abs(shifted.limit - 1e5 - plain.limit) < 1e-6);
}

BOOST_AUTO_TEST_CASE(a_judgement_is_consistent_whatever_comes_in) {
  using Limits = std::numeric_limits<double>;
  const std::array oddities{
      0.0,           1.0,   1e-200, Limits::denorm_min(), 1e149,
      Limits::max(), 1e-10, 1e10,   Limits::infinity(),   Limits::quiet_NaN()};
  std::mt19937_64 random(1);
  for (int round = 0; round < 200; ++round) {
    const DetectorOptions options{.window = static_cast<int>(2 + random() % 60),
                                  .warmup = static_cast<int>(random() % 8)};
    Detector detector(options);
    double value = 0;
    for (int step = 0; step < 150; ++step) {
      if (random() % 3 == 0) value = oddities[random() % oddities.size()];
      if (random() % 5 == 0) value = -value;
      const Judgement foreseen = detector.judge(value);
      const Judgement judgement = detector.update(value);
      BOOST_REQUIRE(judgement.event == foreseen.event && judgement.limit == foreseen.limit);
      BOOST_REQUIRE(judgement.score >= 0 && judgement.age >= 0 && judgement.age <= step);
      if (std::abs(value) < 1e150 && std::isfinite(judgement.limit)) {
        BOOST_REQUIRE(judgement.event.has_value() == (judgement.score > options.threshold));
      }
    }
    Detector loaded(options);
    loaded.load(detector.save());
    BOOST_REQUIRE(loaded == detector);
    for (const double calm : testing::noisy_level(200, 2, 0.05)) detector.update(calm);
    BOOST_TEST(detector.judge(8).event.has_value(), "round " << round << " left it blind");
  }
}

BOOST_AUTO_TEST_CASE(the_advised_threshold_lets_the_value_pass) {
  const Curve curve = eventful_curve(0);
  Detector detector;
  int advised = 0;
  for (const double value : curve) {
    const Judgement judgement = detector.judge(value);
    const std::string advice = judgement.event ? lenient_option({}, "loss.", judgement) : "";
    const bool is_near = judgement.event && std::isfinite(value) && judgement.score <= 12;
    BOOST_TEST(advice.empty() != is_near);
    if (is_near) {
      BOOST_REQUIRE(advice.starts_with("loss.threshold "));
      const double threshold = std::stod(advice.substr(15));
      for (const double factor : {1.0, 0.98}) {
        Detector retuned({.threshold = threshold * factor});
        retuned.load(detector.save());
        BOOST_TEST(retuned.judge(value).event.has_value() == (factor < 1));
      }
      ++advised;
    }
    detector.update(value);
  }
  BOOST_TEST(advised >= 4);
}

BOOST_AUTO_TEST_CASE(a_detector_that_is_saved_and_loaded_at_every_step_judges_bit_for_bit_alike) {
  for (const DetectorOptions& options :
       {DetectorOptions{}, DetectorOptions{.window = 37, .warmup = 0, .mode = Mode::max},
        DetectorOptions::lightning()}) {
    Detector unbroken(options, 3);
    std::string state = unbroken.save();
    for (const double value : eventful_curve(2)) {
      Detector resumed(options, 3);
      resumed.load(state);
      const Judgement expected = unbroken.update(value);
      const Judgement judgement = resumed.update(value);
      BOOST_REQUIRE(judgement.event == expected.event && judgement.limit == expected.limit &&
                    judgement.score == expected.score && judgement.age == expected.age);
      state = resumed.save();
    }
    BOOST_TEST(state == unbroken.save());
  }
}

BOOST_AUTO_TEST_CASE(retuned_options_apply_to_a_loaded_state) {
  const std::string state = detector_after(testing::noisy_level(4000, 0, 1)).save();
  for (const int window : {64, 5000}) {
    Detector detector({.window = window, .threshold = 12});
    detector.load(state);
    BOOST_TEST(!detector.judge(8).event);
    BOOST_TEST(detector.judge(18).event.has_value());
  }
  for (const auto& other : {DetectorOptions{.mode = Mode::max}, DetectorOptions::lightning()}) {
    Detector detector(other);
    detector.load(state);
    BOOST_CHECK(detector == Detector(other));
  }
}

BOOST_AUTO_TEST_CASE(any_damaged_field_is_refused_by_name_and_changes_nothing) {
  for (const DetectorOptions& options : {DetectorOptions{}, DetectorOptions::lightning()}) {
    const Detector before = detector_after(testing::noisy_level(30, 2, 0.1), options);
    const Json state = parse_json(before.save(), "state");
    Detector detector = before;
    const Json leaves = state.flatten();
    for (const auto& leaf : leaves.items()) {
      for (const Json& junk : {Json("junk"), Json(), Json::object()}) {
        Json damaged = state;
        damaged[Json::json_pointer(leaf.key())] = junk;
        const std::string message = refusal([&] { detector.load(damaged.dump()); });
        BOOST_TEST(message.starts_with("the detector's saved state"), leaf.key()
                                                                          << ": " << message);
      }
    }
    for (const std::string& text :
         {std::string(), std::string("[]"), before.save().substr(0, 70)}) {
      BOOST_CHECK_THROW(detector.load(text), InputError);
    }
    BOOST_CHECK(detector == before);
  }
}

BOOST_AUTO_TEST_CASE(a_state_out_of_range_is_refused) {
  const Json state = parse_json(detector_after(testing::noisy_level(30, 2, 0.1)).save(), "state");
  for (const auto& [place, value, named] :
       {std::tuple{"/version", Json(2), "version"}, std::tuple{"/seen", Json(-1), "seen"},
        std::tuple{"/line", Json({1, 2}), "line"}, std::tuple{"/line/3", Json("nan"), "line"},
        std::tuple{"/row", Json({1, 2, 3, 4}), "row"}, std::tuple{"/drift/low", Json("inf"), "low"},
        std::tuple{"/errors/blocks/0/squares", Json(-1), "squares"}}) {
    Json damaged = state;
    damaged[Json::json_pointer(place)] = value;
    const std::string message = refusal([&] { Detector().load(damaged.dump()); });
    BOOST_TEST(message.find(named) != std::string::npos, place << ": " << message);
  }
}

BOOST_AUTO_TEST_CASE(a_bad_option_is_named_with_its_value_and_rule) {
  const auto refused = [](const DetectorOptions& options, int ranks = 1) {
    return refusal([&] { const Detector detector(options, ranks); });
  };
  BOOST_TEST(refused({.window = 1}) == "window is 1, but must be from 2 to 1000000");
  BOOST_TEST(refused({.threshold = 0}) == "threshold is 0, but must be a finite number above 0");
  BOOST_TEST(refused({.threshold = std::nan("")}).starts_with("threshold is nan"));
  BOOST_TEST(refused({.warmup = -1}).starts_with("warmup is -1"));
  BOOST_TEST(refused({.atol = -1}).starts_with("atol is -1"));
  BOOST_TEST(refused({.rtol = std::nan("")}).starts_with("rtol is nan"));
  BOOST_TEST(refused({}, 0).starts_with("ranks is 0"));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
