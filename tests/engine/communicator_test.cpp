#include "spikeguard/communicator.hpp"

#include <array>
#include <stdexcept>

#include <boost/test/unit_test.hpp>

#include "support/communicator_contract.hpp"
#include "support/thread_job.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(communicators)

BOOST_AUTO_TEST_CASE(one_process_keeps_the_contract) {
  SingleProcess job;
  test::contract::check_all(job);
  BOOST_TEST(!job.sum_cuda_floats({}));
}

BOOST_AUTO_TEST_CASE(threads_keep_the_contract) {
  for (const int ranks : {1, 2, 4}) test::run_ranks(ranks, test::contract::check_all);
}

BOOST_AUTO_TEST_CASE(threads_count_their_collectives) {
  const auto count = test::run_ranks(3, [](Communicator& job) {
    job.sum({});
    BOOST_TEST(test::collectives(job) == 1U);
    job.all_gather("");
  });
  BOOST_TEST(count == 2U);
}

BOOST_AUTO_TEST_CASE(threads_fail_where_a_job_would_hang) {
  const auto sums_of_different_lengths = [](Communicator& job) {
    std::array<double, 2> values{};
    job.sum(std::span(values).first(job.rank()));
  };
  const auto one_rank_leaves = [](Communicator& job) {
    if (job.rank() != 1) job.sum({});
  };
  const auto one_rank_throws = [](Communicator& job) {
    if (job.rank() == 2) throw std::range_error("the cause");
    job.sum({});
  };
  BOOST_CHECK_THROW(test::run_ranks(2, sums_of_different_lengths), test::CollectiveMismatch);
  BOOST_CHECK_THROW(test::run_ranks(3, one_rank_leaves), test::CollectiveMismatch);
  BOOST_CHECK_THROW(test::run_ranks(3, one_rank_throws), std::range_error);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
