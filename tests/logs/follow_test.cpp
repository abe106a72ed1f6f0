#include <unistd.h>

#include <array>
#include <deque>
#include <functional>

#include "logs/event_writer.hpp"
#include "logs/reading.hpp"

namespace spikeguard::logs::test {

struct GrowingLog {
  GrowingLog() { write_file(path, ""); }
  void then_append(const std::string& bytes) {
    actions.emplace_back([=, this] { write_file(path, bytes, std::ios::app); });
  }
  void then_overwrite(const std::string& bytes) {
    actions.emplace_back([=, this] { write_file(path, bytes); });
  }
  std::string steps() {
    LogReader reader(path, following(actions));
    return steps_of(reader);
  }

  ScratchFolder folder;
  std::filesystem::path path = folder / "log";
  std::deque<std::function<void()>> actions;
};

BOOST_AUTO_TEST_SUITE(follow)

BOOST_AUTO_TEST_CASE(a_log_that_grows_in_pieces_reads_like_the_whole) {
  for (const char* name : {"splits.tsv", "wandb.csv", "nested.jsonl", "console.log", "bars.log",
                           "long.csv", "lightning.csv", "simple.tfevents"}) {
    GrowingLog log;
    const std::string bytes = sample(name);
    for (std::size_t at = 0; at < bytes.size(); at += 23) log.then_append(bytes.substr(at, 23));
    const Outcome outcome = read_path(log.path, following(log.actions));
    BOOST_TEST(outcome.rows == sample_rows, name << " gives " << outcome.rows << outcome.error);
  }
}

BOOST_FIXTURE_TEST_CASE(a_row_comes_as_soon_as_its_line_ends, GrowingLog) {
  then_append("step,loss\n1,2.5\n2,2.");
  then_append("25\n");
  LogReader reader(path, following(actions));
  Row row;
  BOOST_REQUIRE(reader.next(row));
  BOOST_TEST(actions.size() == 1U);
  BOOST_REQUIRE(reader.next(row));
  BOOST_TEST(row.loss.value_or(0) == 2.25);
}

BOOST_FIXTURE_TEST_CASE(a_rewrite_that_adds_a_column_repeats_nothing, GrowingLog) {
  then_append("step,loss\n1,3\n2,3\n");
  then_overwrite("step,val_loss,loss\n1,,3\n2,,3\n3,9,3\n");
  BOOST_TEST(steps() == "1 2 3");
}

BOOST_FIXTURE_TEST_CASE(a_file_that_was_cut_back_or_begun_again_restarts, GrowingLog) {
  then_append("step,loss\n1,3\n2,3\n3,3\n");
  then_overwrite("step,loss\n1,3\n");
  then_append("2,3\n");
  then_overwrite("step,loss\n7,5\n8,5\n9,5\n");
  then_overwrite("");
  BOOST_TEST(steps() == "1 2 3 !2 !7 8 9");
}

BOOST_FIXTURE_TEST_CASE(a_file_that_was_replaced_is_opened_again, GrowingLog) {
  then_append("step,loss\n1,3\n");
  actions.emplace_back([&] {
    write_file(folder / "new", "step,loss\n1,3\n2,3\n");
    std::filesystem::rename(folder / "new", path);
  });
  BOOST_TEST(steps() == "1 2");
}

BOOST_FIXTURE_TEST_CASE(new_event_files_are_found, GrowingLog) {
  for (const int time : {100, 200}) {
    const auto file = folder / ("events.out.tfevents." + std::to_string(time));
    actions.emplace_back([=] { write_file(file, event_file(1, 4, 2.5, time)); });
  }
  path = folder.path();
  BOOST_TEST(steps() == "1 2 3 4 !1 2 3 4");
}

BOOST_AUTO_TEST_CASE(standard_input_is_read_and_followed) {
  const int own_input = ::dup(STDIN_FILENO);
  for (const bool followed : {false, true}) {
    std::array<int, 2> ends{};
    BOOST_REQUIRE(::pipe(ends.data()) == 0);
    ::dup2(ends[0], STDIN_FILENO);
    std::deque<std::function<void()>> actions{[&] {
      const std::string bytes = sample("console.log");
      BOOST_TEST(::write(ends[1], bytes.data(), bytes.size()) > 0);
      ::close(ends[1]);
    }};
    if (!followed) actions.front()();
    BOOST_TEST(read_path("-", followed ? following(actions) : ReadOptions{}).rows == sample_rows);
    ::close(ends[0]);
  }
  ::dup2(own_input, STDIN_FILENO);
  ::close(own_input);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
