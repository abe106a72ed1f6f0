#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include <boost/test/unit_test.hpp>

#include "storage/files.hpp"
#include "support/faulty_files.hpp"
#include "support/scratch_folder.hpp"

namespace spikeguard::test {

inline void put_file(const std::filesystem::path& file, std::string_view content) {
  std::ofstream(file, std::ios::binary) << content;
}

inline std::string get_file(const std::filesystem::path& file) { return real_files().read(file); }

/// Passes if `action` throws an `Exception` whose message holds `words`.
template <class Exception, class Action>
boost::test_tools::predicate_result throws_saying(std::string_view words, Action action) {
  boost::test_tools::predicate_result result(false);
  try {
    action();
    result.message() << "nothing was thrown";
  } catch (const Exception& error) {
    result = std::string_view(error.what()).find(words) != std::string_view::npos;
    result.message() << "wanted \"" << words << "\" in: " << error.what();
  }
  return result;
}

/// Calls `scenario(folder, files, fault)` with each fault at each file operation in turn, and last
/// with none. Returns how many operations the scenario makes.
template <class Scenario>
int at_every_file_operation(Scenario scenario) {
  int operations = 0;
  for (const Fault fault : all_faults) {
    for (operations = 0;; ++operations) {
      BOOST_TEST_INFO_SCOPE("fault " << static_cast<int>(fault) << " at operation " << operations);
      const ScratchFolder folder;
      FaultyFiles files(fault, operations);
      scenario(folder, files, fault);
      if (!files.failed()) break;
    }
  }
  return operations;
}

}  // namespace spikeguard::test
