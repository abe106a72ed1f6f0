// What the scan takes from the process: memory and threads.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "engine/support/test_tensor.hpp"
#include "spikeguard/scan.hpp"
#include "support/counted_allocations.hpp"

namespace spikeguard {
namespace {

using testing::allocations;

struct Model {
  std::vector<testing::TestTensor> tensors{10, {ScalarType::fp32, 100'000, 0.5}};
  std::vector<TensorView> views = testing::views_of(tensors);
  static constexpr double norm = 500;
};

long running_threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(scan_resources, Model)

BOOST_AUTO_TEST_CASE(no_more_threads_are_started_than_allowed) {
  Scanner scanner;
  const long before = running_threads();
  scanner.scan(views);
  BOOST_TEST(running_threads() == before);
  scanner.set_threads(3);
  scanner.scan(std::span(views).first(1));
  BOOST_TEST(running_threads() == before, "a small scan needs no help");
  for (int call = 0; call < 20; ++call) BOOST_TEST(scanner.scan(views).norm == norm);
  BOOST_TEST(running_threads() == before + 2);
}

BOOST_AUTO_TEST_CASE(nothing_is_allocated_after_the_first_call) {
  Scanner scanner;
  scanner.set_threads(2);
  const long at_first = allocations;
  scanner.scan(views);
  const long before = allocations;
  tensors[3].set(7, NAN);
  scanner.scan(views);
  scanner.zero_non_finite(views);
  scanner.scale(views, 0.5);
  const long after = allocations;
  BOOST_TEST(before > at_first);
  BOOST_TEST(after == before);
}

BOOST_AUTO_TEST_CASE(a_child_of_fork_can_use_or_destroy_its_parents_scanner) {
  Scanner used;
  Scanner destroyed;
  for (Scanner* scanner : {&used, &destroyed}) {
    scanner->set_threads(2);
    scanner->scan(views);
  }
  const pid_t child = fork();
  if (child == 0) {
    signal(SIGALRM, SIG_DFL);
    alarm(60);
    destroyed = Scanner();
    _exit(used.scan(views).norm == norm ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  BOOST_TEST(status == 0);
  BOOST_TEST(used.scan(views).norm == norm);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
