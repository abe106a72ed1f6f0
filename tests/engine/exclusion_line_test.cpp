#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <string>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/record.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(exclusion_lines)

using namespace test;

ExclusionLine parse_line(std::string_view text) { return line_from_json(parse_json(text, "it")); }

Event through_text(const Event& event) {
  return std::get<SkipLine>(parse_line(dump_json(line_to_json(SkipLine{event})))).event;
}

BOOST_AUTO_TEST_CASE(every_field_of_an_event_round_trips) {
  // The binding stops compiling when Event gains a field.
  const auto [kind, signal, action, batch, since_batch, value, expected, limit, ranks, host,
              micro_batch, parameters, origin, transient, remedy, cause, dropped_samples] =
      through_text({EventKind::level_shift,
                    "größe \"\n",
                    Action::raise,
                    17,
                    0,
                    -std::numeric_limits<double>::infinity(),
                    -0.0,
                    std::nan(""),
                    {0, 7},
                    "node-3",
                    0,
                    "head.weight",
                    "log",
                    true,
                    "threshold 9"});
  BOOST_CHECK(kind == EventKind::level_shift && action == Action::raise);
  BOOST_CHECK(signal == "größe \"\n" && host == "node-3" && parameters == "head.weight");
  // A line of `recover` holds these two beside its event.
  BOOST_CHECK(!cause && dropped_samples == 0);
  BOOST_CHECK(origin == "log" && remedy == "threshold 9" && transient);
  BOOST_CHECK(batch == 17 && since_batch == 0 && micro_batch == 0 && ranks == std::vector({0, 7}));
  BOOST_CHECK(std::isinf(value) && value < 0 && std::signbit(expected) && std::isnan(limit));
  BOOST_TEST(dump_json(line_to_json(SkipLine{{.action = Action::skip}})) ==
             R"({"type":"skip","batch":0,"epoch":0,"batch_in_epoch":0})");
}

BOOST_AUTO_TEST_CASE(doubles_round_trip_bit_for_bit) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 3000; ++i) {
    // Shifted patterns are subnormal.
    const std::uint64_t bits = random() >> (i % 8 == 0 ? 12 + i % 50 : 0);
    const auto value = std::bit_cast<double>(bits);
    if (std::isnan(value)) continue;
    BOOST_REQUIRE_EQUAL(std::bit_cast<std::uint64_t>(through_text({.value = value}).value), bits);
  }
}

BOOST_AUTO_TEST_CASE(a_person_may_write_the_least) {
  const auto skip = parse_line(R"({"type":"skip","batch":9,"why":["unknown","field"]})");
  BOOST_CHECK(std::get<SkipLine>(skip).event.action == Action::skip);
  BOOST_TEST(dump_json(line_to_json(skip)) ==
             R"({"type":"skip","batch":9,"epoch":0,"batch_in_epoch":0})");
  BOOST_TEST(dump_json(line_to_json(parse_line(R"({"last":5,"first":3,"type":"rollback"})"))) ==
             R"({"type":"rollback","first":3,"last":5,"to_batch":3,"attempt":1,"batch":5})");
}

BOOST_AUTO_TEST_CASE(a_line_that_went_through_a_data_frame_loads) {
  const auto skip = parse_line(R"({"type":"skip","seed":null,"batch":9.0,"ranks":[1.0]})");
  BOOST_TEST(dump_json(line_to_json(skip)) ==
             R"({"type":"skip","batch":9,"epoch":0,"batch_in_epoch":0,"ranks":[1]})");
}

BOOST_AUTO_TEST_CASE(a_bad_line_is_refused_by_field) {
  for (const auto& bad : std::initializer_list<std::pair<std::string_view, std::string_view>>{
           {R"([9])", "expected a JSON object"},
           {R"({"batch":9})", "type is missing"},
           {R"({"type":"keep","batch":9})", "must be one of skip, exclude, include, rollback"},
           {R"({"type":"skip"})", "batch is missing"},
           {R"({"type":"skip","batch":-1})", "batch is -1"},
           {R"({"type":"skip","batch":1.5})", "batch is 1.5"},
           {R"({"type":"skip","batch":"9"})", "a whole number"},
           {R"({"type":"skip","batch":9223372036854775807})", "from 0 to"},
           {R"({"type":"skip","batch":9,"reason":"luck"})", "there are spike, non_finite"},
           {R"({"type":"skip","batch":9,"value":"big"})", "value is \"big\""},
           {R"({"type":"skip","batch":9,"ranks":[4294967296]})", "ranks is"},
           {R"({"type":"skip","batch":9,"ranks":[0.5]})", "ranks is"},
           {R"({"type":"skip","batch":9,"rank_count":0})", "rank_count is 0"},
           {R"({"type":"skip","batch":9,"flags":[1]})", "flags is"},
           {R"({"type":"skip","batch":9,"flags":[{"signal":"loss"}]})", "flags.value is missing"},
           {R"({"type":"skip","batch":9,"flags":[{"rank":-1}]})", "flags.rank is -1"},
           {R"({"type":"exclude","first":3})", "last is missing"},
           {R"({"type":"exclude","first":3,"last":2})", "at least first, which is 3"},
           {R"({"type":"include","first":3,"last":2})", "at least first, which is 3"},
           {R"({"type":"rollback","first":3,"last":4,"lr_scale":"nan"})", "lr_scale is"},
           {R"({"type":"rollback","first":3,"last":4,"lr_batches":-2})", "lr_batches is -2"}}) {
    BOOST_TEST(throws_saying<InputError>(bad.second, [&] { parse_line(bad.first); }));
  }
}

BOOST_AUTO_TEST_CASE(names_parse_back) {
  using enum Action;
  for (const Action action : {observe, clip, zero, Action::skip, Action::rollback, Action::raise}) {
    BOOST_CHECK(parse_action(to_string(action)) == action);
  }
  BOOST_TEST(to_string(zero) == "zero");
  BOOST_TEST(to_string(EventKind::non_finite) == "non_finite");
  BOOST_TEST(to_string(Stop::requested) == "requested");
  BOOST_CHECK(parse_event_kind("drift") == EventKind::drift);
  BOOST_TEST(throws_saying<InputError>("observe, clip, zero, skip, rollback, raise",
                                       [] { parse_action("stop"); }));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
