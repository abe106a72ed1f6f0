#pragma once

#include <boost/test/unit_test.hpp>

#include "engine/support/faulty_files.hpp"
#include "storage/files.hpp"
#include "support/checks.hpp"
#include "support/scratch_folder.hpp"

namespace spikeguard::test {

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
