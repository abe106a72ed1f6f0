#include <limits>
#include <stdexcept>

#include <boost/test/unit_test.hpp>

#include "spikeguard/detail/record.hpp"
#include "spikeguard/guard.hpp"
#include "support/checks.hpp"
#include "support/scratch_folder.hpp"
#include "support/thread_job.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(on_event)

using namespace test;

constexpr double no_number = std::numeric_limits<double>::quiet_NaN();

BOOST_AUTO_TEST_CASE(rank_zero_hears_of_any_rank_and_what_it_throws_ends_nothing) {
  std::vector<std::pair<int, Event>> heard;
  std::string told;
  std::int64_t steps = 0;
  run_ranks(3, [&](Communicator& communicator) {
    GuardOptions options = quietly({}, &told);
    options.on_event = [&](const Event& event) {
      heard.emplace_back(communicator.rank(), event);
      if (event.batch == 2) throw std::runtime_error("the chat\nis down");
      throw 7;  // NOLINT(hicpp-exception-baseclass): a user's function may
    };
    Guard guard(communicator, options);
    for (int batch = 0; batch < 8; ++batch) {
      guard.observe(communicator.rank() == 2 && batch % 4 == 2 ? no_number : 1.0);
      guard.check();
    }
    if (communicator.rank() == 0) steps = guard.position().step;
  });
  BOOST_TEST(steps == 6);
  BOOST_REQUIRE(heard.size() == 2U);
  const auto& [rank, event] = heard.front();
  BOOST_TEST((rank == 0 && event.action == Action::skip && event.ranks == std::vector{2}));
  BOOST_TEST(told.find("batch 2, and the run goes on: the chat\\x0ais down") != std::string::npos,
             told);
  BOOST_TEST(told.find("batch 6 (2 times so far)") != std::string::npos);
}

BOOST_AUTO_TEST_CASE(a_batch_that_one_rank_drops_is_skipped_on_all_and_never_run_again) {
  const ScratchFolder folder;
  std::vector<Verdict> verdicts(3);
  run_ranks(3, [&](Communicator& communicator) {
    Guard guard(communicator, quietly({.directory = folder.path()}));
    guard.observe(communicator.rank() == 0 ? no_number : 1.0);
    if (communicator.rank() == 1) guard.drop_batch("out of memory");
    verdicts[communicator.rank()] = guard.check({.can_retry = communicator.rank() != 1});
  });
  for (const Verdict& verdict : verdicts) {
    BOOST_TEST((verdict.action == Action::skip && !verdict.applied && !verdict.retry));
    BOOST_TEST(describe(verdict.events.at(0)).ends_with("the batch is skipped; out of memory."));
    BOOST_TEST(verdict.events.at(0).ranks == std::vector{1}, boost::test_tools::per_element());
  }
  BOOST_TEST(read_exclusions(exclusion_path(folder.path())).exclusions.contains(0));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
