#include <limits>

#include "logs/event_writer.hpp"
#include "logs/reading.hpp"
#include "spikeguard/detail/event_file.hpp"

namespace spikeguard::logs::test {
BOOST_AUTO_TEST_SUITE(formats)

BOOST_AUTO_TEST_CASE(numbers_without_a_header) {
  BOOST_TEST(rows_of("2.5\n-inf\nnan\n1e-3\n") == "0,2.5, 1,-inf, 2,nan, 3,0.001,");
  BOOST_TEST(rows_of("2,5\n2,25\n") == "0,2.5, 1,2.25,");
  BOOST_TEST(rows_of("5 2.5\n6 2.25\n") == "5,2.5, 6,2.25,");
  BOOST_TEST(rows_of("1700000000123 2.5 5\n1700000000456 2.25 6\n") == "5,2.5, 6,2.25,");
  BOOST_TEST(rows_of("5,2.5,0.1\n6,2.25,0.1\n", {.loss = "column 2"}) == "5,2.5, 6,2.25,");
}

BOOST_AUTO_TEST_CASE(tables_in_other_shapes) {
  BOOST_TEST(rows_of("| step | loss |\n|---|---|\n| 1 | 2.5 |\n") == "1,2.5,");
  BOOST_TEST(rows_of("# step  loss\n  1   2.5\n 10   tensor(2.25)\n") == "1,2.5, 10,2.25,");
  BOOST_TEST(rows_of("Step\tTraining Loss\n1\tNo log\n2\t2.5\n") == "2,2.5,");
  BOOST_TEST(rows_of("step,loss\n1,2.5\nloss,step\n2.25,2\n") == "1,2.5, 2,2.25,");
  BOOST_TEST(rows_of("step,type,value\n0,hella,0.25\n0,train,2.5\n0,val,9.5\n") == "0,2.5,");
}

BOOST_AUTO_TEST_CASE(a_row_with_a_word_for_its_step_is_a_summary) {
  const Outcome outcome = read_bytes("loss,step\n2.5,1\n2.25,2\n9.5,overall\n");
  BOOST_TEST(outcome.rows == "1,2.5, 2,2.25,");
  BOOST_TEST(says(outcome.notes, "step is not a number"));
}

BOOST_AUTO_TEST_CASE(a_damaged_table_names_the_line) {
  BOOST_TEST(says(rows_of("loss,step\n2.5,1\n#DIV/0!,2\n"), "line 3, \"loss\" holds \"#DIV/0!\""));
  BOOST_TEST(says(rows_of("step,loss\n1,2.5\n2,2.3,2.25\n"), "line 3 has 3 cells"));
  BOOST_TEST(says(rows_of("step,loss\n1,2.5\n2,\"2.5\n3,2\n4,2\n"), "line 3 opens a quote"));
  BOOST_TEST(says(rows_of("step\tloss\n1\t2,500\n2\t2,250\n"), "decimals or thousands"));
}

BOOST_AUTO_TEST_CASE(json_in_other_shapes) {
  BOOST_TEST(rows_of("[2.5, Infinity, -Infinity]") == "0,2.5, 1,inf, 2,-inf,");
  BOOST_TEST(rows_of("[[1.7e9, 5, 2.5], [1.8e9, 6, 2.25]]") == "5,2.5, 6,2.25,");
  BOOST_TEST(rows_of(R"({"columns": ["loss", "step"], "data": [[2.5, 5]]})") == "5,2.5,");
  BOOST_TEST(rows_of(R"({"5": {"loss": 2.5}, "6": {"loss": 2.25}})") == "5,2.5, 6,2.25,");
  BOOST_TEST(rows_of(R"({"loss": [{"step": 5, "value": 2.5}]})") == "5,2.5,");
  BOOST_TEST(rows_of(R"({"loss": {"1": 3, "10": 1, "2": 2}})") == "1,3, 2,2, 10,1,");
  BOOST_TEST(rows_of(R"({"step": 5, "loss": 2.5})") == "5,2.5,");
  BOOST_TEST(rows_of("{\"note\": \"caf\xe9 in Latin-1\", \"loss\": [2.5]}") == "0,2.5,");
  BOOST_TEST(rows_of(sample("trainer_state.json"), {.loss = "eval_loss", .grad_norm = "none"}) ==
             "20,9.5,");
}

BOOST_AUTO_TEST_CASE(damaged_json_names_the_line) {
  BOOST_TEST(says(rows_of("{\"loss\": [\n1,\n2 3]}"), "line 3 is not valid JSON"));
  const Outcome lines = read_bytes("{\"loss\": 1}\n{\"lo{\"loss\": 2}\n{\"loss\": 3}\n");
  BOOST_TEST(lines.rows == "0,1, 1,3,");
  BOOST_TEST(says(lines.notes, "such as line 2"));
}

BOOST_AUTO_TEST_CASE(the_files_of_a_tensorboard_run_follow_each_other) {
  const ScratchFolder folder;
  write_file(folder / "train/events.out.tfevents.1.host", sample("simple.tfevents"));
  write_file(folder / "train/events.out.tfevents.2.host", event_file(10, 12, 4, 2e9, "Loss/train"));
  write_file(folder / "validation/events.out.tfevents.1.host", sample("simple.tfevents"));
  LogReader reader(folder.path(), {});
  BOOST_TEST(steps_of(reader) == "10 20 30 40 !10 11 12");
}

BOOST_AUTO_TEST_CASE(tensorboard_runs_are_not_mixed) {
  const ScratchFolder folder;
  write_file(folder / "a/events.out.tfevents.1.host", sample("simple.tfevents"));
  write_file(folder / "b/events.out.tfevents.1.host", sample("tensor.tfevents"));
  BOOST_TEST(says(read_path(folder.path()).error, "\"b - Loss/train\""));
  BOOST_TEST(read_path(folder.path(), {.loss = "b - Loss/train"}).rows == sample_rows);
}

BOOST_AUTO_TEST_CASE(notes_that_a_copy_left_beside_an_event_file_are_not_read) {
  const ScratchFolder folder;
  write_file(folder / "run/events.out.tfevents.1", sample("simple.tfevents"));
  write_file(folder / "run/events.out.tfevents.1:Zone.Identifier", "[ZoneTransfer]\r\nZoneId=3");
  write_file(folder / "__MACOSX/run/._events.out.tfevents.1", "\5\26\7 Mac OS X        ");
  const Outcome outcome = read_path(folder.path());
  BOOST_TEST(outcome.rows == sample_rows);
  BOOST_TEST(outcome.columns.loss == "Loss/train");
  BOOST_TEST(!says(outcome.notes, "Warning"));
}

BOOST_AUTO_TEST_CASE(a_damaged_event_file_is_named_and_the_next_is_read) {
  const ScratchFolder folder;
  write_file(folder / "events.out.tfevents.1", event_file(1, 2, 2.5, 100) + std::string(64, '\0'));
  write_file(folder / "events.out.tfevents.2", event_file(3, 3, 1.5, 200));
  const Outcome outcome = read_path(folder.path());
  BOOST_TEST(outcome.rows == "1,2.5, 2,2.5, 3,1.5,");
  BOOST_TEST(says(outcome.notes, "the rest of \"events.out.tfevents.1\", damaged"));
}

BOOST_AUTO_TEST_CASE(a_damaged_event_is_left_out_with_a_warning) {
  std::string bytes = sample("simple.tfevents");
  bytes[bytes.rfind("Loss/train") + 13] ^= 1;
  const Outcome outcome = read_bytes(bytes);
  BOOST_TEST(outcome.rows == "10,4.5,1.5 20,4.25,2.5 30,nan,0.5");
  BOOST_TEST(says(outcome.notes, "damaged events"));
  BOOST_TEST(says(read_bytes(bytes.substr(0, bytes.size() - 3)).notes, "cut off"));
}

BOOST_AUTO_TEST_CASE(a_scalar_may_be_a_tensor_of_any_number_type) {
  using namespace std::string_literals;
  const auto field = [](char key, const std::string& bytes) {
    return std::string{key, static_cast<char>(bytes.size())} + bytes;
  };
  const auto scalar = [&](char dtype, const std::string& content) {
    const std::string tensor = std::string{'\x08', dtype} + field('\x22', content);
    const std::string event =
        field('\x2a', field('\x0a', field('\x0a', "x") + field('\x42', tensor)));
    return scalars_of_event(event).values.at(0).second;
  };
  BOOST_TEST(scalar(1, "\0\0\x20\x40"s) == 2.5);
  BOOST_TEST(scalar(2, "\0\0\0\0\0\0\x04\x40"s) == 2.5);
  BOOST_TEST(scalar(3, "\xfe\xff\xff\xff") == -2);
  BOOST_TEST(scalar(14, "\x20\x40") == 2.5);
  BOOST_TEST(scalar(19, "\0\xc1"s) == -2.5);
  BOOST_TEST(scalar(19, "\x01\0"s) == 0x1p-24);
  BOOST_TEST(scalar(19, "\0\x7c"s) == std::numeric_limits<double>::infinity());
}

BOOST_AUTO_TEST_CASE(a_pattern_names_the_columns) {
  const std::string text = "#5 => 2.5 <1.5>\nnoise\n#6 => nan\n";
  BOOST_TEST(
      rows_of(text, {.pattern = R"(#(?P<step>\d+) => (?P<loss>\S+)( <(?P<grad_norm>.*)>)?)"}) ==
      "5,2.5,1.5 6,nan,");
  BOOST_TEST(says(rows_of(text, {.pattern = "(?P<loss>"}), "not a regular expression"));
  BOOST_TEST(says(rows_of(text, {.pattern = "=> (.*)"}), "needs a named group"));
  BOOST_TEST(says(rows_of(text, {.pattern = "cost (?P<loss>.*)"}), "no number in any line"));
  BOOST_TEST(says(rows_of(text, {.pattern = "(?P<loss>.*)"}), "which is not a number"));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
