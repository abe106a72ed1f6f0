#include "spikeguard/mpi.hpp"

#include <array>
#include <chrono>
#include <cmath>
#include <string>
#include <thread>

#include <boost/test/unit_test.hpp>

#include "spikeguard/errors.hpp"
#include "support/communicator_contract.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(mpi_communicator)

BOOST_AUTO_TEST_CASE(keeps_the_contract) {
  MpiCommunicator job;
  test::contract::check_all(job);
  BOOST_TEST(job.local_rank() == job.rank());
}

BOOST_AUTO_TEST_CASE(moves_messages_of_several_pieces) {
  MpiCommunicator job;
  test::contract::sums_floats(job, 4'500'000);
  test::contract::moves_bytes(job, 17'000'000);
}

BOOST_AUTO_TEST_CASE(moves_more_than_2_gb, *boost::unit_test::disabled()) {
  MpiCommunicator job;
  const std::size_t length = (std::size_t{1} << 31) + 5;
  const std::string bytes =
      job.broadcast(test::contract::bytes_of(0, job.rank() == 0 ? length : 0));
  BOOST_TEST_REQUIRE(bytes.size() == length);
  const std::string period = test::contract::bytes_of(0, 251);
  std::size_t wrong = 0;
  for (std::size_t at = 0; at < length; at += period.size()) {
    wrong += period.starts_with(std::string_view(bytes).substr(at, period.size())) ? 0 : 1;
  }
  BOOST_TEST(wrong == 0U);
}

BOOST_AUTO_TEST_CASE(works_on_a_part_of_the_job_that_the_program_then_frees) {
  const MpiCommunicator world;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() % 2, world.rank(), &half);
  MpiCommunicator job(half, {.deadline = std::nullopt});
  MPI_Comm_free(&half);
  BOOST_TEST(job.rank() == world.rank() / 2);
  test::contract::sums_doubles(job);
}

BOOST_AUTO_TEST_CASE(leaves_the_programs_own_messages_alone) {
  MpiCommunicator job;
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  test::contract::moves_bytes(job, 4);
  const int sent = 42;
  MPI_Send(&sent, 1, MPI_INT, job.rank(), 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  BOOST_TEST(received == sent);
}

BOOST_AUTO_TEST_CASE(a_late_rank_is_not_taken_for_one_that_left_an_earlier_communicator) {
  for (int round = 0; round < 8; ++round) {
    MpiCommunicator job;
    if (job.rank() == round % job.size())
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    BOOST_TEST(job.broadcast(std::to_string(round)) == std::to_string(round));
  }
}

BOOST_AUTO_TEST_CASE(all_ranks_agree_on_whether_cuda_memory_can_be_summed) {
  MpiCommunicator job;
  std::array able{job.sum_cuda_floats({}) ? 1.0 : 0.0};
  job.sum(able);
  BOOST_TEST((able[0] == 0 || able[0] == job.size()));
}

BOOST_AUTO_TEST_CASE(refuses_bad_arguments) {
  for (const double seconds : {0.0, -1.0, std::nan("")}) {
    const MpiOptions options{.deadline = std::chrono::duration<double>(seconds)};
    BOOST_CHECK_THROW(MpiCommunicator{options}, InputError);
  }
  BOOST_CHECK_THROW(MpiCommunicator{MPI_COMM_NULL}, InputError);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
