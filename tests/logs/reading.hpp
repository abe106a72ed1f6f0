#pragma once

#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "analysis/log_reader.hpp"
#include "spikeguard/errors.hpp"
#include "support/scratch_folder.hpp"

namespace spikeguard::logs::test {

using spikeguard::test::ScratchFolder;

inline constexpr std::string_view samples_folder = SPIKEGUARD_FIXTURES "/../logs/samples";

/// What every file in samples/ holds. TensorBoard's own writer made the two event files.
inline constexpr std::string_view sample_rows = "10,4.5,1.5 20,4.25,2.5 30,nan,0.5 40,3.75,";

inline void write_file(const std::filesystem::path& path, const std::string& bytes,
                       std::ios::openmode mode = std::ios::out) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary | mode) << bytes;
}

inline std::string sample(const std::string& name) {
  std::ifstream file(std::filesystem::path(samples_folder) / name, std::ios::binary);
  BOOST_REQUIRE(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

inline std::vector<std::string> sample_names() {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(samples_folder)) {
    names.insert(entry.path().filename());
  }
  BOOST_REQUIRE(!names.empty());
  return {names.begin(), names.end()};
}

struct Outcome {
  /// As `convert` prints them, without the header and with spaces between them.
  std::string rows;
  std::string notes;
  std::string error;
  Columns columns;
};

inline Outcome read_path(const std::filesystem::path& path, ReadOptions options = {}) {
  Outcome outcome;
  options.on_note = [&](const std::string& note) { outcome.notes += note + '\n'; };
  std::ostringstream out;
  try {
    LogReader reader(path, options);
    outcome.columns = reader.columns();
    write_converted(reader, out);
  } catch (const InputError& error) {
    outcome.error = error.what();
  }
  std::istringstream lines(out.str());
  std::string line;
  for (std::getline(lines, line); std::getline(lines, line);) {
    outcome.rows += (outcome.rows.empty() ? "" : " ") + line;
  }
  return outcome;
}

/// The file's name gives nothing away.
inline Outcome read_bytes(const std::string& bytes, const ReadOptions& options = {}) {
  const ScratchFolder folder;
  write_file(folder / "log", bytes);
  return read_path(folder / "log", options);
}

/// The rows, or else the error.
inline std::string rows_of(const std::string& bytes, const ReadOptions& options = {}) {
  const Outcome outcome = read_bytes(bytes, options);
  return outcome.error.empty() ? outcome.rows : outcome.error;
}

/// Each time that the reader waits, the next action runs. When none is left, it stops following.
inline ReadOptions following(std::deque<std::function<void()>>& actions) {
  return {.wait_for_more = [&actions] {
    if (actions.empty()) return false;
    actions.front()();
    actions.pop_front();
    return true;
  }};
}

/// The steps of the remaining rows, with "!" before a restart.
inline std::string steps_of(LogReader& reader) {
  std::string steps;
  for (Row row; reader.next(row);) {
    steps += (steps.empty() ? "" : " ") + std::string(row.restart ? "!" : "");
    steps += std::to_string(row.step);
  }
  return steps;
}

inline std::string steps_of(const std::string& bytes, const ReadOptions& options = {}) {
  const ScratchFolder folder;
  write_file(folder / "log", bytes);
  LogReader reader(folder / "log", options);
  return steps_of(reader);
}

inline std::string repeated(const std::string& text, std::size_t times) {
  std::string out;
  for (std::size_t i = 0; i < times; ++i) out += text;
  return out;
}

inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (std::size_t at = text.find(from); at != text.npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

/// The text once for each of these steps, which takes the place of "$S".
inline std::string stepped(const std::string& text, int first, int last) {
  std::string out;
  for (int step = first; step <= last; ++step) out += replaced(text, "$S", std::to_string(step));
  return out;
}

inline boost::test_tools::predicate_result says(const std::string& text, const std::string& part) {
  boost::test_tools::predicate_result result(text.find(part) != text.npos);
  result.message() << "the text is: " << text;
  return result;
}

}  // namespace spikeguard::logs::test
