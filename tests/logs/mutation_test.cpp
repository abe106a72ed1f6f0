#include <array>
#include <random>

#include "logs/any_bytes.hpp"
#include "logs/reading.hpp"
#include "spikeguard/detail/event_file.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::logs::test {
namespace {

void mutate(std::string& bytes, std::mt19937& random) {
  static const std::array<std::string, 20> pieces{
      "\n", "\r", ",", ";",     "\"",   "{",     "}",    "[",  "]",      "\x1b[",
      "%|", "(",  "/", "1e999", "-nan", " loss", "step", "\\", "/rank0", "99999999999999999999"};
  const std::size_t at = random() % (bytes.size() + 1);
  const std::size_t length = random() % 40;
  switch (random() % 4) {
    case 0:
      bytes.replace(at, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      bytes.erase(at, length);
      break;
    case 2:
      bytes.insert(at, bytes.substr(random() % (bytes.size() + 1), length));
      break;
    default:
      bytes.insert(at, pieces[random() % pieces.size()]);
  }
}

}  // namespace

BOOST_AUTO_TEST_SUITE(mutation)

BOOST_AUTO_TEST_CASE(a_damaged_log_is_read_or_refused) {
  std::mt19937 random(1);
  std::size_t read = 0;
  std::size_t refused = 0;
  for (const std::string& name : sample_names()) {
    for (std::size_t round = 0; round < 300; ++round) {
      std::string bytes = sample(name);
      for (std::size_t changes = 1 + random() % 6; changes > 0; --changes) mutate(bytes, random);
      if (random() % 4 == 0) bytes.resize(random() % (bytes.size() + 1));
      BOOST_TEST_CONTEXT(printable(bytes)) {
        BOOST_CHECK_NO_THROW(++(read_any_bytes(bytes, round) > 0 ? read : refused));
      }
    }
  }
  BOOST_TEST(read > 500U);
  BOOST_TEST(refused > 500U);
}

BOOST_AUTO_TEST_CASE(a_damaged_event_gives_only_tags_from_its_own_bytes) {
  std::mt19937 random(2);
  const std::string file = sample("tensor.tfevents");
  std::size_t tags = 0;
  for (std::size_t at = 0; at < file.size();) {
    const EventRecord record = first_record(std::string_view(file).substr(at));
    for (int round = 0; round < 200; ++round) {
      std::string event(record.event);
      mutate(event, random);
      for (const auto& [tag, value] : scalars_of_event(event).values) {
        BOOST_TEST(event.find(tag) != event.npos);
        ++tags;
      }
    }
    at += EventRecord::frame_size + record.event_size;
  }
  BOOST_TEST(tags > 100U);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
