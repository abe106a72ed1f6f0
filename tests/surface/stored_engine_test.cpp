#include <cstdint>
#include <fstream>
#include <limits>
#include <map>
#include <string>
#include <utility>

#include <boost/test/unit_test.hpp>

#include "spikeguard/guard.hpp"
#include "surface/recorded.hpp"

// The states of detectors and guards that version 0.1 wrote; see tests/fixtures/README.md.
namespace spikeguard::test {
namespace {

constexpr int saved_at = 300;
constexpr int curve_length = 340;

// A falling curve with spikes on both sides of `saved_at`, and a rise at its end.
double curve(std::int64_t index) {
  const double level = 4 - (static_cast<double>(index) / 512) + (index >= 330 ? 2 : 0);
  const bool spike = index == 100 || index == saved_at - 1 || index == saved_at + 1;
  return level + (static_cast<double>(index * index % 101) / 1024) + (spike ? 20 : 0);
}

std::map<std::string, DetectorOptions> toy_detectors() {
  return {{"adaptive", {.window = 64, .threshold = 5}},
          {"adaptive-max", {.window = 32, .mode = Mode::max}},
          {"lightning", DetectorOptions::lightning()}};
}

Recorded feed(Detector& detector, int first, int end) {
  const double sign = detector.options().mode == Mode::max ? -1 : 1;
  Recorded seen;
  for (int index = first; index < end; ++index) {
    const Judgement judgement = detector.update(sign * curve(index));
    seen["expected"].push_back(judgement.expected);
    seen["limit"].push_back(judgement.limit);
    seen["event"].push_back(judgement.event ? static_cast<int>(*judgement.event) : -1);
  }
  return seen;
}

GuardOptions toy_guard_options(const std::filesystem::path& directory) {
  return {.directory = directory,
          .data_order = {.seed = 3, .global_batch_size = 8, .data_size = 960},
          .loss = {.detector = {.window = 64}},
          .signals = {{"other", {DetectorOptions::lightning(), Action::observe}}},
          .lookback = 2,
          .budget = {.in_a_row = 2},
          .log = [](std::string_view) {}};
}

// The skip budget runs out just after `saved_at`, if the skips before it are remembered.
Recorded feed(Guard& guard, int end) {
  Recorded seen;
  while (guard.position().batch < end) {
    const std::int64_t batch = guard.position().batch;
    if (guard.position().batch_in_epoch == 120) guard.end_epoch();
    const bool broken = (batch >= 200 && batch <= 202) || batch == saved_at;
    guard.observe(broken ? std::numeric_limits<double>::quiet_NaN() : curve(batch));
    guard.observe("other", curve(batch + 7));
    try {
      seen["applied"].push_back(guard.check().applied ? 1 : 0);
    } catch (const TrainingSpikeException&) {
      seen["raised"].push_back(static_cast<double>(batch));
    }
    for (const Reading& reading : guard.readings()) {
      if (reading.limit) seen[reading.signal + "_limit"].push_back(*reading.limit);
    }
  }
  return seen;
}

}  // namespace

BOOST_AUTO_TEST_CASE(make_fixtures, *boost::unit_test::disabled()) {
  BOOST_REQUIRE(std::filesystem::create_directory("engine"));
  for (const auto& [name, options] : toy_detectors()) {
    Detector detector(options);
    feed(detector, 0, saved_at);
    std::ofstream("engine/" + name + ".json") << detector.save();
    write_recorded("engine/" + name + "-later.txt", feed(detector, saved_at, curve_length));
  }
  SingleProcess alone;
  Guard guard(alone, toy_guard_options("engine"));
  feed(guard, saved_at);
  std::ofstream("engine/guard-state.json") << guard.save();
  Guard unbroken(alone, toy_guard_options({}));
  feed(unbroken, saved_at);
  write_recorded("engine/guard-later.txt", feed(unbroken, curve_length));
}

BOOST_AUTO_TEST_SUITE(stored_engine)

BOOST_AUTO_TEST_CASE(detectors_of_both_rules_go_on_with_their_limits) {
  const StoredCopy stored("engine");
  for (const auto& [name, options] : toy_detectors()) {
    BOOST_TEST_CONTEXT(name) {
      Detector detector(options);
      detector.load(text_of(stored / (name + ".json")));
      check_recorded(feed(detector, saved_at, curve_length), stored / (name + "-later.txt"),
                     rounding);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_guard_goes_on_with_its_limits_and_its_skip_budget) {
  const StoredCopy stored("engine");
  const std::string lines = text_of(stored / "excluded_batches.jsonl");
  SingleProcess alone;
  Guard guard(alone, toy_guard_options(stored.path()));
  const std::string state = text_of(stored / "guard-state.json");
  BOOST_CHECK(!guard.why_outdated(state));
  guard.load(state);
  BOOST_CHECK(guard.position() == Position({300, 295, 2, 60}));
  for (int batch = 0; batch < curve_length; ++batch) {
    BOOST_TEST(guard.is_excluded(batch) ==
               (batch == 100 || (batch >= 200 && batch <= 202) || batch == 299));
  }
  const Recorded later = feed(guard, curve_length);
  BOOST_TEST(later.at("raised").front() == saved_at + 1);
  check_recorded(later, stored / "guard-later.txt", rounding);
  BOOST_TEST(text_of(stored / "excluded_batches.jsonl").starts_with(lines));
}

BOOST_AUTO_TEST_CASE(the_state_of_two_ranks_goes_on_alone_after_its_rollback) {
  const StoredCopy stored("guard");
  GuardOptions options{.directory = stored.path(), .log = [](std::string_view) {}};
  options.load(stored / "options.json");
  BOOST_TEST(options.loss.detector.threshold == 5.5);
  BOOST_CHECK(options.signals.at("accuracy").detector.rule == Rule::lightning);
  SingleProcess alone;
  Guard guard(alone, std::move(options));
  guard.load(text_of(stored / "guard-state.json"));
  BOOST_CHECK(guard.position() == Position({58, 45, 0, 58}));
  BOOST_TEST(guard.rollbacks() == 1);
  guard.observe(2.4);
  const Verdict verdict = guard.check();
  BOOST_TEST(verdict.applied);
  BOOST_TEST(verdict.lr_scale == 0.5);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
