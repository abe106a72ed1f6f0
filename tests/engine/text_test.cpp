#include "spikeguard/detail/text.hpp"

#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detail/json.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(text)

BOOST_AUTO_TEST_CASE(control_characters_cannot_reach_a_terminal) {
  BOOST_TEST(printable("a\x1b[2Jb\n") == "a\\x1b[2Jb\\x0a");
  BOOST_TEST(printable("\xc2\x9b\xff") == "\\xc2\\x9b\\xff");
  // Overlong, half of a UTF-16 pair, and cut off before a sound character.
  BOOST_TEST(printable("\xc0\xaf\xed\xa0\x80\xe6\x90z") == "\\xc0\\xaf\\xed\\xa0\\x80\\xe6\\x90z");
  BOOST_TEST(printable("größe 損失") == "größe 損失");
  BOOST_TEST(excerpt("ööö", 3) == "ö...");
}

BOOST_AUTO_TEST_CASE(marks_that_turn_the_text_around_are_spelt_out_everywhere) {
  // U+202E and U+009B, in pieces that no editor takes for those characters.
  const std::string text = std::string("ö\xe2\x80") + "\xae" + "\xc2\x9b";
  BOOST_TEST(printable(text) == "ö\\xe2\\x80\\xae\\xc2\\x9b");
  BOOST_TEST(csv_text(text) == printable(text));
  BOOST_TEST(dump_json(text) == "\"ö\\u202e\\u009b\"");
  BOOST_TEST(parse_json(dump_json(text), "it").get<std::string>() == text);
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
  BOOST_TEST(to_plain_utf8("\xfe\xff\0004\xde\0\0002"s) == "4\ufffd2");
}

BOOST_AUTO_TEST_CASE(a_piece_of_utf16_is_whole_up_to_its_last_character) {
  for (const Encoding encoding : {Encoding::utf16_little_endian, Encoding::utf16_big_endian}) {
    const std::string bytes = from_utf8("a😀", encoding);
    BOOST_TEST(to_utf8(bytes, encoding) == "a😀");
    const std::vector<std::size_t> whole{0, 0, 2, 2, 2, 2, 6};
    for (std::size_t size = 0; size < whole.size(); ++size) {
      BOOST_TEST(size_of_whole_utf16(bytes.substr(0, size), encoding) == whole[size]);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
