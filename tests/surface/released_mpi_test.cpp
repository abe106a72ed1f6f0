#include <array>
#include <chrono>
#include <utility>

#include <boost/test/unit_test.hpp>

#include "spikeguard/mpi.hpp"

// A user's program for version 0.1: it must compile and pass as it is.
namespace spikeguard::test {
BOOST_AUTO_TEST_SUITE(released_mpi)

using namespace std::chrono_literals;

BOOST_AUTO_TEST_CASE(options_keep_their_fields_and_defaults) {
  BOOST_CHECK(MpiOptions().deadline == 30min);
  BOOST_CHECK(MpiOptions{1.5s}.deadline == MpiOptions{.deadline = 1.5s}.deadline);
}

BOOST_AUTO_TEST_CASE(every_constructor_gives_a_communicator) {
  MpiCommunicator world;
  MpiCommunicator patient(MpiOptions{.deadline = std::nullopt});
  MpiCommunicator self(MPI_COMM_SELF);
  MpiCommunicator given(MPI_COMM_WORLD, {.deadline = 5min});
  BOOST_CHECK(self.size() == 1 && patient.size() == world.size() && given.size() == world.size());

  for (MpiCommunicator* each : {&world, &patient, &self, &given}) {
    const Communicator& base = *each;
    const int size = base.size();
    BOOST_TEST(std::as_const(*each).local_rank() == base.rank());
    std::array<double, 1> doubles{1};
    std::array<float, 1> floats{1};
    each->sum(doubles);
    each->sum_floats(floats);
    BOOST_CHECK(doubles[0] == size && floats[0] == static_cast<float>(size));
    const std::vector<std::string> ranks = each->all_gather(std::to_string(each->rank()));
    BOOST_TEST(each->broadcast(ranks.at(base.rank())) == "0");
    BOOST_TEST(std::ssize(each->gather("a")) == (base.rank() == 0 ? size : 0));
    BOOST_TEST(each->scatter(ranks) == std::to_string(base.rank()));
  }
  // Only with a GPU would there be memory to give it.
  bool (MpiCommunicator::* const volatile sum_cuda)(std::span<float>) =
      &MpiCommunicator::sum_cuda_floats;
  BOOST_CHECK(sum_cuda != nullptr);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::test
