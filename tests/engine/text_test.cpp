#include "spikeguard/detail/text.hpp"

#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(text)

BOOST_AUTO_TEST_CASE(control_characters_cannot_reach_a_terminal) {
  BOOST_TEST(printable("a\x1b[2Jb\n") == "a\\x1b[2Jb\\x0a");
  BOOST_TEST(printable("\xc2\x9b\xff") == "\\xc2\\x9b\\xff");
  BOOST_TEST(printable("größe 損失") == "größe 損失");
  BOOST_TEST(excerpt("ööö", 3) == "ö...");
}

BOOST_AUTO_TEST_CASE(ranks_are_named_in_runs) {
  BOOST_TEST(name_ranks(std::vector{3}) == "rank 3");
  BOOST_TEST(name_ranks(std::vector{0, 1, 2, 7}) == "ranks 0-2, 7");
  BOOST_TEST(name_ranks(std::vector{0, 2, 4, 6, 8, 10, 12, 14, 16, 18}) ==
             "ranks 0, 2, 4, 6, 8, 10, 12, 14, ... (10 in all)");
}

BOOST_AUTO_TEST_CASE(a_csv_cell_is_never_a_formula) {
  BOOST_TEST(csv_text("=1+1") == "'=1+1");
  BOOST_TEST(csv_text("a,\"b\"") == "\"a,\"\"b\"\"\"");
}

BOOST_AUTO_TEST_CASE(utf16_becomes_utf8) {
  using namespace std::string_literals;
  BOOST_TEST(to_plain_utf8("\xff\xfe{\0\xf6\0\x3d\xd8\x00\xde"s) == "{ö😀");
  BOOST_TEST(to_plain_utf8("\xfe\xff\0{"s) == "{");
  BOOST_TEST(to_plain_utf8("\xef\xbb\xbf{") == "{");
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
