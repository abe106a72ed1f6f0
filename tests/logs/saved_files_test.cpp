#include <zlib.h>

#include "logs/reading.hpp"

namespace spikeguard::logs::test {
namespace {

std::string as_utf16(const std::string& text, bool little_endian) {
  std::string out;
  for (const char16_t unit : std::filesystem::path("\ufeff" + text).u16string()) {
    const std::string bytes{static_cast<char>(unit >> 8), static_cast<char>(unit & 0xff)};
    out += little_endian ? std::string(bytes.rbegin(), bytes.rend()) : bytes;
  }
  return out;
}

std::string zipped(const std::string& bytes) {
  const ScratchFolder folder;
  gzFile file = gzopen((folder / "zipped").c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  std::ifstream in(folder / "zipped", std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(saved_files)

BOOST_AUTO_TEST_CASE(every_format_gives_the_same_rows_however_it_was_saved) {
  for (const std::string& name : sample_names()) {
    BOOST_TEST_CONTEXT(name) {
      const std::string bytes = sample(name);
      BOOST_TEST(rows_of(bytes) == sample_rows);
      BOOST_TEST(rows_of(zipped(bytes.substr(0, 100)) + zipped(bytes.substr(100))) == sample_rows);
      if (name.ends_with(".tfevents")) continue;
      BOOST_TEST(rows_of("\xef\xbb\xbf" + bytes) == sample_rows);
      BOOST_TEST(rows_of(as_utf16(bytes, true)) == sample_rows);
      BOOST_TEST(rows_of(as_utf16(bytes, false)) == sample_rows);
      BOOST_TEST(rows_of(as_utf16(bytes, true).substr(2)) == sample_rows);
      for (const char* line_end : {"\r\n", "\r", "\n\n", "  \n"}) {
        BOOST_TEST(rows_of(replaced(bytes, "\n", line_end)) == sample_rows);
      }
      BOOST_TEST(rows_of("# first attempt\n" + bytes) == sample_rows);
      BOOST_TEST(rows_of(bytes.substr(0, bytes.size() - 1)) == sample_rows);
      BOOST_TEST(rows_of(replaced(bytes, "loss", "LOSS")) == sample_rows);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_cut_at_any_byte_of_the_last_line_never_gives_a_wrong_value) {
  const std::vector<std::pair<std::string, std::string>> logs{
      {"step,loss\n", "@,4.125\n"},
      {"step,loss,lr\n", "@,4.125,0.1\n"},
      {"", "{\"step\": @, \"loss\": 4.125}\n"},
      {"[", "{\"loss\": 4.125, \"step\": @},\n"},
      {"", "step @ | loss 4.125\n"},
      {"", "iteration @ | lm loss: 0.4125E+01 |\n"}};
  for (const auto& [head, line] : logs) {
    std::string text = head;
    for (int step = 10; step < 30; ++step) text += replaced(line, "@", std::to_string(step));
    const std::string last = replaced(line, "@", "30");
    for (std::size_t kept = 1; kept < last.size(); ++kept) {
      const std::string rows = rows_of(text + last.substr(0, kept));
      BOOST_TEST((rows.ends_with(" 29,4.125,") || rows.ends_with(" 30,4.125,")),
                 last.substr(0, kept) << " gives " << rows);
    }
  }
  BOOST_TEST(says(read_bytes("step,loss,lr\n1,2.5,0.1\n2,2.").notes, "its end is cut off"));
}

BOOST_AUTO_TEST_CASE(what_is_no_log_is_named) {
  BOOST_TEST(says(rows_of(""), "it is empty"));
  BOOST_TEST(says(rows_of("step,loss\n"), "a header but no rows"));
  BOOST_TEST(says(rows_of("PK\x03\x04 and so on"), "zip archive"));
  BOOST_TEST(says(rows_of("version https://git-lfs.example/spec\n"), "git lfs pull"));
  BOOST_TEST(says(rows_of(repeated("\x01\x02\x80q", 50)), "neither text nor"));
  BOOST_TEST(says(rows_of("Dear all,\nthe run is done.\n"), "--pattern"));
  BOOST_TEST(says(rows_of("\x1f\x8b\x08\xff and so on"), "gzip data is damaged"));
  const ScratchFolder folder;
  BOOST_TEST(says(read_path(folder / "absent").error, "absent: cannot open it: No such file"));
  BOOST_TEST(says(read_path(folder.path()).error, "this folder holds no metrics.csv"));
}

BOOST_AUTO_TEST_CASE(settings_and_spikeguards_other_files_are_no_logs) {
  for (const char* name :
       {"v1/train/options.json", "v1/trainer/tuned.json", "v1/train/summary.json",
        "v1/engine/guard-state.json", "v1/engine/adaptive.json", "v1/train/excluded_batches.jsonl",
        "v2/excluded_batches.jsonl", "v3/story/excluded_batches.jsonl",
        "v3/story/spikeguard_status.json"}) {
    const Outcome outcome = read_path(std::filesystem::path(SPIKEGUARD_FIXTURES) / name);
    BOOST_TEST(says(outcome.error, "not a training log"), name << ": " << outcome.error);
  }
  BOOST_TEST(says(rows_of(R"({"loss": {"window": 64}})"), "not a training log"));
  BOOST_TEST(rows_of(R"({"version": 1, "loss": [2.5]})") == "0,2.5,");
}

BOOST_AUTO_TEST_CASE(a_name_cannot_reach_the_terminal_as_a_control_code) {
  const std::string error = rows_of("[{\"a\\u001b[2J loss\": 1, \"b loss\": 2}]");
  BOOST_TEST(says(error, "a\\x1b[2J loss"));
}

BOOST_AUTO_TEST_CASE(limits_are_stated_when_they_are_passed) {
  BOOST_TEST(says(rows_of(repeated("[", 100'000)), "limit of 64 levels"));
  BOOST_TEST(says(rows_of(repeated("{\"loss\": 1}\n", 3) + repeated("{\"a\":", 100) + "\n"),
                  "limit of 64 levels"));
  BOOST_TEST(says(rows_of(repeated("step 1 loss 2.5\n", 9) + std::string((4 << 20) + 1, 'x')),
                  "line 10 is longer than the limit of 4 MiB"));
  const std::string opening = zipped("[1,");
  BOOST_TEST(says(rows_of(opening + repeated(zipped(repeated("1,", 1 << 19)), 20)),
                  "limit of 10000000 values"));
  BOOST_TEST(says(rows_of(opening + repeated(zipped(std::string(1 << 20, ' ')), 3072)),
                  "limit of 256 MiB"));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
