#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "waiting.hpp"

namespace spikeguard::mpi {
BOOST_AUTO_TEST_SUITE(roll_call)

BOOST_AUTO_TEST_CASE(names_absent_ranks_by_host) {
  BOOST_TEST(name_absent({{1, "sum"}}, {"b", "b", "a", "a"}) ==
             "rank 0 on b; ranks 2-3 on a did not arrive");
}

BOOST_AUTO_TEST_CASE(says_where_each_rank_waits_when_none_is_absent) {
  const auto text = name_absent({{0, "sum"}, {1, "sum"}, {2, "gather"}}, {"a", "a", "a"});
  BOOST_TEST(text.ends_with("(ranks 0-1 in sum; rank 2 in gather)"), text);
}

BOOST_AUTO_TEST_CASE(stays_short_when_many_hosts_are_absent) {
  std::vector<std::string> hosts(1000);
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) hosts[rank] = std::to_string(rank);
  const auto text = name_absent({{0, "sum"}}, hosts);
  BOOST_TEST(text.ends_with("rank 8 on 8; ... (999 in all) did not arrive"), text);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::mpi
