#include "spikeguard/detail/json.hpp"

#include <cstdint>
#include <string>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(json_text)

using namespace test;
using namespace std::string_literals;

auto is_refused(const std::string& text, std::string_view words) {
  return throws_saying<InputError>(words, [&] { parse_json(text, "it"); });
}

std::int64_t whole_number(const std::string& text) {
  return Fields(parse_json("{\"n\":" + text + "}", "it")).integer("n");
}

BOOST_AUTO_TEST_CASE(nothing_is_dropped_in_silence) {
  BOOST_TEST(is_refused(R"({"a":{"b":1},"c":2,"a":3})", "it has the key \"a\" twice"));
  BOOST_TEST(is_refused("{}\0{}"s, "it holds NUL"));
  BOOST_TEST(is_refused("{} {}", "not valid JSON"));
  BOOST_TEST(parse_json(R"({"a":{"a":1},"b":[{"a":2},{"a":3}]})", "it").size() == 2U);
}

BOOST_AUTO_TEST_CASE(an_error_has_a_line_only_where_the_text_has_lines) {
  BOOST_TEST(is_refused("{\"a\":1,}", "(column 8: "));
  BOOST_TEST(is_refused("{,\n}", "line 1, column 2"));
  BOOST_TEST(is_refused("{\n\"a\":1,}", "line 2, column 7"));
}

BOOST_AUTO_TEST_CASE(depth_is_limited) {
  const auto nested = [](std::size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  BOOST_TEST(dump_json(parse_json(nested(32), "it")) == nested(32));
  BOOST_TEST(is_refused(nested(33), "nested more than 32 deep"));
}

BOOST_AUTO_TEST_CASE(a_whole_number_may_be_written_as_a_float_that_is_exact) {
  BOOST_TEST(whole_number("17.0") == 17);
  BOOST_TEST(whole_number("-1e3") == -1000);
  BOOST_TEST(whole_number("9007199254740993") == 9'007'199'254'740'993);
  for (const char* bad : {"17.5", "9007199254740993.0", "9223372036854775808", "true", "\"1\""}) {
    BOOST_TEST(throws_saying<InputError>("a whole number", [&] { whole_number(bad); }));
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
