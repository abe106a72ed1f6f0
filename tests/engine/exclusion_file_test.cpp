#include "record/exclusion_file.hpp"

#include <array>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(exclusion_files)

using namespace test;
using namespace std::string_literals;

std::string header() { return "{\"type\":\"header\",\"version\":1,\"seed\":7}\n"; }
std::string skip_text(int batch) {
  return R"({"type":"skip","batch":)" + std::to_string(batch) + "}";
}

void add(ExclusionFile& writer, std::int64_t batch) {
  writer.append(std::array<ExclusionLine, 1>{SkipLine{.event = {.batch = batch}}});
}

// The first batch of each line, as in "3 5".
std::string batches(const ExclusionRecord& record) {
  std::string text;
  for (const auto& line : record.exclusions.lines()) {
    text += (text.empty() ? "" : " ") + std::to_string(range_of(line).first);
  }
  return text;
}

std::string as_utf16(std::string_view ascii, bool little_endian) {
  std::string bytes = little_endian ? "\xff\xfe" : "\xfe\xff";
  for (const char c : ascii) bytes += little_endian ? std::string{c, '\0'} : std::string{'\0', c};
  return bytes;
}

struct OnDisk {
  ScratchFolder folder;
  std::filesystem::path file = exclusion_path(folder.path());
  FaultyFiles fast_disk;

  ExclusionFile open(const DataOrder& order = {}) { return {file, order, fast_disk}; }

  void check_loads_and_grows(const std::string& content, const std::string& expected, bool warns) {
    put_file(file, content);
    BOOST_TEST(batches(read_exclusions(file)) == expected);
    BOOST_TEST(get_file(file) == content);
    ExclusionFile writer = open();
    BOOST_TEST(batches(writer.record()) == expected);
    BOOST_TEST(writer.record().warnings.size() == (warns ? 1U : 0U));
    add(writer, 98);
    add(writer, 99);
    BOOST_TEST(batches(read_exclusions(file)) ==
               expected + (expected.empty() ? "" : " ") + "98 99");
    BOOST_TEST(read_exclusions(file).warnings.empty());
  }

  void check_refused(const std::string& content, std::string_view words) {
    put_file(file, content);
    BOOST_TEST(throws_saying<InputError>(words, [&] { read_exclusions(file); }));
    BOOST_TEST(throws_saying<InputError>(words, [&] { open(); }));
    BOOST_TEST(get_file(file) == content);
  }
};

BOOST_FIXTURE_TEST_CASE(a_second_run_adds_to_the_first, OnDisk) {
  file = folder / "new/run/excluded_batches.jsonl";
  for (const int batch : {17, 4}) {
    ExclusionFile writer(file, {.seed = 7});
    add(writer, batch);
  }
  BOOST_TEST(get_file(file).starts_with(header()));
  BOOST_TEST(batches(read_exclusions(exclusion_path(folder / "new/run"))) == "17 4");
  BOOST_TEST(exclusion_path(file) == file);
}

BOOST_FIXTURE_TEST_CASE(another_order_is_refused_by_field, OnDisk) {
  open({7, 16, 1000});
  const std::string content = get_file(file) + R"({"type":"sk)";
  put_file(file, content);
  BOOST_TEST(throws_saying<InputError>("seed 7, but this run has 8", [&] { open({8, 16, 1000}); }));
  BOOST_TEST(throws_saying<InputError>("global_batch_size 16", [&] { open({7, 32, 1000}); }));
  BOOST_TEST(throws_saying<InputError>("data_size 1000", [&] { open({.data_size = 9}); }));
  BOOST_TEST(get_file(file) == content);
  BOOST_CHECK(open({.seed = 7}).record().order.data_size == 1000);
}

BOOST_FIXTURE_TEST_CASE(a_file_made_by_hand_learns_the_order_with_a_runs_first_line, OnDisk) {
  open();
  const std::string by_hand = get_file(file);
  open({.seed = 8});
  BOOST_TEST(get_file(file) == by_hand);
  {
    ExclusionFile writer = open({.seed = 7});
    add(writer, 1);
    add(writer, 2);
  }
  BOOST_TEST(std::ranges::count(get_file(file), '\n') == 4);
  BOOST_TEST(throws_saying<InputError>("seed 7", [&] { open({.seed = 8}); }));
}

BOOST_FIXTURE_TEST_CASE(the_first_include_line_raises_the_version_for_good, OnDisk) {
  const std::array<ExclusionLine, 1> include{IncludeLine{{1, 1}}};
  const std::string include_text = R"({"type":"include","first":1,"last":1})"
                                   "\n";
  std::string expected;
  {
    ExclusionFile writer = open();
    add(writer, 1);
    expected = get_file(file) + "{\"type\":\"header\",\"version\":2}\n" + include_text;
    writer.append(include);
    writer.append(include);
  }
  open().append(include);
  expected += include_text + include_text;
  BOOST_TEST(get_file(file) == expected);
  ExclusionFile writer = open({.seed = 7});
  add(writer, 2);
  BOOST_TEST(get_file(file).starts_with(expected + R"({"type":"header","version":2,"seed":7})"));
}

BOOST_FIXTURE_TEST_CASE(an_include_line_typed_into_a_version_1_file_works, OnDisk) {
  check_loads_and_grows(header() + skip_text(3) + "\n" + R"({"type":"include","first":0,"last":9})",
                        "3 0", false);
  BOOST_CHECK(read_exclusions(file).exclusions.ranges() == std::vector<BatchRange>({{98, 99}}));
}

BOOST_FIXTURE_TEST_CASE(there_is_one_writer_and_any_number_of_readers, OnDisk) {
  {
    ExclusionFile writer = open();
    add(writer, 1);
    BOOST_TEST(batches(read_exclusions(file)) == "1");
    BOOST_TEST(throws_saying<InputError>("is locked by a run", [&] { open(); }));
  }
  BOOST_TEST(open().record().warnings.empty());
  fast_disk.refuse_locks();
  BOOST_TEST(open().record().warnings.at(0).find("without locks") != std::string::npos);
}

BOOST_FIXTURE_TEST_CASE(lines_reach_a_file_that_an_editor_saved_during_the_run, OnDisk) {
  ExclusionFile writer = open();
  real_files().replace(file, get_file(file) + skip_text(1));
  add(writer, 2);
  put_file(file, get_file(file) + skip_text(3));
  add(writer, 4);
  BOOST_TEST(batches(read_exclusions(file)) == "1 2 3 4");
  BOOST_TEST(throws_saying<InputError>("is locked", [&] { open(); }));
}

BOOST_FIXTURE_TEST_CASE(files_as_editors_save_them_load_and_grow, OnDisk) {
  const std::string lf = header() + skip_text(3) + "\n\n \t\n" + skip_text(5);
  std::string crlf;
  for (const char c : lf) crlf += c == '\n' ? "\r\n"s : std::string{c};
  for (const std::string& text : {lf, lf + "\n", "\n" + lf + "\n  ", crlf, crlf + "\r\n"}) {
    for (const std::string& content :
         {text, "\xef\xbb\xbf" + text, as_utf16(text, true), as_utf16(text, false)}) {
      check_loads_and_grows(content, "3 5", false);
      BOOST_TEST(get_file(file).starts_with(content));
    }
  }
  check_loads_and_grows(crlf, "3 5", false);
  BOOST_TEST(get_file(file).ends_with("}\r\n"));
  check_loads_and_grows(lf + "\n" + lf, "3 5 3 5", false);
}

BOOST_FIXTURE_TEST_CASE(a_note_survives_in_a_utf16_file, OnDisk) {
  put_file(file, as_utf16(header(), true));
  open().append(std::array<ExclusionLine, 1>{ExcludeLine{{1, 2}, "größe 😀\n"}});
  BOOST_TEST(std::get<ExcludeLine>(read_exclusions(file).exclusions.lines().at(0)).note ==
             "größe 😀\n");
}

BOOST_FIXTURE_TEST_CASE(a_file_cut_at_any_byte_keeps_its_whole_lines, OnDisk) {
  const std::string first = header() + skip_text(3);
  const std::string all =
      first + "\n" + R"({"type":"skip","batch":5,"value":-1.5e-7,"transient":true,"a":"\u00f6"})";
  for (const std::size_t unit : {1U, 2U}) {
    const std::string bytes = unit == 1 ? all : as_utf16(all, false);
    const std::size_t mark = unit == 1 ? 0 : 2;
    for (std::size_t size = mark + unit; size <= bytes.size(); ++size) {
      BOOST_TEST_INFO_SCOPE(size << " bytes in units of " << unit);
      const std::string kept = all.substr(0, (size - mark) / unit);
      const std::string expected = kept == all ? "3 5" : kept.starts_with(first) ? "3" : "";
      const bool whole = size % unit == 0 && (kept.ends_with('}') || kept.ends_with('\n'));
      check_loads_and_grows(bytes.substr(0, size), expected, !whole);
      check_loads_and_grows(bytes.substr(0, size) + std::string(40, '\0'), expected, true);
    }
  }
  check_loads_and_grows("", "", false);
  check_loads_and_grows(std::string(40, '\0'), "", true);
  check_loads_and_grows(first + "\n" + std::string(8192, '\0'), "3", true);
  check_loads_and_grows(first + "\n{\"note\":\"\xc3", "3", true);
}

BOOST_FIXTURE_TEST_CASE(other_damage_is_an_error_that_names_the_line, OnDisk) {
  const std::string two = header() + skip_text(3) + "\n";
  check_refused(two + "{\"type\":\"sk\n", "jsonl, line 3: it is not valid JSON");
  check_refused(two + "\n{\"type\":\"sk\n" + skip_text(5), "line 4");
  check_refused(two + R"({"type":"skip","batch":5,})", "line 3");
  check_refused(two + R"({"type":"skip","batch":1e999})", "line 3");
  check_refused(two + R"({"type":"keep"})", "line 3: type is \"keep\"");
  check_refused(two + R"({"type":"skip","batch":5,"batch":6})", "line 3: it has the key");
  check_refused(two + "5", "line 3");
  check_refused(two + skip_text(4) + skip_text(5) + "\n", "line 3");
  check_refused(two + skip_text(4) + "\0\0"s + skip_text(5) + "\n", "line 3: it holds NUL");
  check_refused(two + "{\"a\":" + std::string(100'000, '[') + "\n", "nested more than");
  check_refused(two + R"({"type":"header","version":1,"seed":8})", "line 3: seed is 8");
  check_refused(std::string(4096, '\0'), "4096 bytes hold no header");
  check_refused(R"({"type":"header","version":4})", "upgrade spikeguard");
  check_refused(skip_text(3) + "\n", R"(begins with the line {"type":"header","version":1})");
  check_refused(as_utf16(two, true).substr(2), "not saved as UTF-8");
  for (const char* foreign : {"[3, 4]", "hello", R"({"loss": 2.5)"}) {
    check_refused(foreign, "line 1");
  }
}

BOOST_FIXTURE_TEST_CASE(a_missing_or_unwritable_file_is_bad_input, OnDisk) {
  BOOST_TEST(throws_saying<InputError>("No such file", [&] { read_exclusions(file); }));
  put_file(file, "");
  BOOST_TEST(read_exclusions(file).warnings.at(0).ends_with("is empty"));
  file /= "below-a-file";
  BOOST_TEST(throws_saying<InputError>("Not a directory", [&] { open(); }));
}

BOOST_FIXTURE_TEST_CASE(a_huge_file_is_refused_with_its_limit, OnDisk) {
  put_file(file, "");
  std::filesystem::resize_file(file, std::uint64_t{3} << 30U);  // sparse
  BOOST_TEST(throws_saying<InputError>("limit of 512 MiB", [&] { read_exclusions(file); }));
  BOOST_TEST(throws_saying<InputError>("limit of 512 MiB", [&] { open(); }));
  BOOST_TEST(throws_saying<InputError>("limit of 64 MiB", [&] { read_text_file(file); }));
  // A device has no size to look at.
  BOOST_TEST(throws_saying<InputError>("limit of 64 MiB", [&] { read_text_file("/dev/zero"); }));
}

BOOST_FIXTURE_TEST_CASE(a_line_that_would_not_load_is_never_written, OnDisk) {
  const std::array<ExclusionLine, 2> lines{ExcludeLine{{1, 2}}, ExcludeLine{{-1, 0}}};
  BOOST_TEST(throws_saying<InputError>("first is -1", [&] { open().append(lines); }));
  BOOST_TEST(batches(read_exclusions(file)).empty());
}

BOOST_FIXTURE_TEST_CASE(a_large_file_loads_and_is_not_read_again_to_add_a_line, OnDisk) {
  constexpr int count = 20'000;
  std::string text = header() + R"({"type":"skip","batch":0,"flags":[)";
  for (int rank = 0; rank < count; ++rank) text += R"({"signal":"loss","value":9},)";
  text.back() = ']';
  text += "}\n";
  for (int line = count - 1; line > 0; --line) text += skip_text(2 * line) + "\n";
  put_file(file, text);

  ExclusionFile writer = open();
  BOOST_TEST(std::ssize(writer.record().exclusions.ranges()) == count);
  BOOST_TEST(std::ssize(writer.record().exclusions.skip_at(0)->flags) == count);
  for (int batch = 1; batch < 100; batch += 2) add(writer, batch);
  BOOST_TEST(fast_disk.bytes_read() == text.size());
}

BOOST_AUTO_TEST_CASE(random_damage_never_loses_a_line_in_silence) {
  const std::string intact = header() + skip_text(3) + "\n" + skip_text(5) + "\n";
  const ScratchFolder folder;
  std::mt19937 random(3);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes = intact;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    put_file(folder / "file", bytes);
    try {
      const ExclusionRecord record = read_exclusions(folder / "file");
      BOOST_REQUIRE(record.exclusions.lines().size() == 2 || !record.warnings.empty());
    } catch (const InputError&) {
      ++refused;
    }
  }
  BOOST_TEST(refused > 2000);
}

BOOST_AUTO_TEST_CASE(no_fault_loses_an_acknowledged_line) {
  for (const std::string& before :
       {""s, header() + skip_text(0), header() + skip_text(0) + "\n{"}) {
    const auto scenario = [&](const ScratchFolder& folder, FaultyFiles& files, Fault fault) {
      const auto file = exclusion_path(folder.path());
      if (!before.empty()) put_file(file, before);
      std::string acknowledged = before.empty() ? "" : "0";
      std::optional<ExclusionFile> writer;
      for (const int batch : {1, 2, 3}) {
        try {
          if (!writer) writer.emplace(file, DataOrder{.seed = 7}, files);
          add(*writer, batch);
          acknowledged += (acknowledged.empty() ? "" : " ") + std::to_string(batch);
        } catch (const Error&) {
          BOOST_TEST(files.failed());
        }
      }
      writer.reset();
      const bool crashed = files.failed() && is_crash(fault);
      if (!crashed) files.crash(Fault::power_cut);

      FaultyFiles restarted;
      const std::string found = batches(ExclusionFile(file, {.seed = 7}, restarted).record());
      // Only a crash may leave a line that was not acknowledged.
      BOOST_TEST((crashed ? found.substr(0, acknowledged.size()) : found) == acknowledged);
    };
    BOOST_TEST(at_every_file_operation(scenario) > 15);
  }
}

BOOST_FIXTURE_TEST_CASE(a_line_that_a_killed_run_had_not_synced_is_safe_once_loaded, OnDisk) {
  fast_disk.open(file)->append(header() + skip_text(3) + "\n");
  BOOST_TEST(batches(open().record()) == "3");
  fast_disk.crash(Fault::power_cut);
  BOOST_TEST(batches(read_exclusions(file)) == "3");
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
