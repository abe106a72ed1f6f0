#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include <boost/test/unit_test.hpp>

#include "spikeguard/communicator.hpp"
#include "spikeguard/errors.hpp"

/// What every Communicator must do. Each check runs on every rank.
namespace spikeguard::test::contract {

/// Bytes that differ by rank and by place, zeros among them.
inline std::string bytes_of(int rank, std::size_t length) {
  std::string period(251, '\0');
  std::iota(period.begin(), period.end(), static_cast<char>(-rank));
  std::string bytes;
  bytes.reserve(length);
  while (bytes.size() < length) bytes.append(period, 0, length - bytes.size());
  return bytes;
}

inline void sums_doubles(Communicator& job) {
  const double last_only = job.rank() == job.size() - 1 ? 1 : 0;
  const double infinity = std::numeric_limits<double>::infinity();
  std::vector<double> values{1, job.rank() + 1.0, last_only * 1e300, last_only > 0 ? infinity : 0,
                             last_only > 0 ? std::nan("") : 0};
  job.sum(values);
  BOOST_TEST(values[0] == job.size());
  BOOST_TEST(values[1] == job.size() * (job.size() + 1) / 2.0);
  BOOST_TEST(values[2] == 1e300);
  BOOST_TEST(values[3] == infinity);
  BOOST_TEST(std::isnan(values[4]));
  job.sum({});
}

inline void gives_all_ranks_the_same_bits(Communicator& job) {
  std::vector<double> values(5000);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = std::tan(static_cast<double>(i) + job.rank() / 7.0);
  }
  job.sum(values);
  const std::string own(reinterpret_cast<const char*>(values.data()), values.size() * 8);
  for (const auto& other : job.all_gather(own)) BOOST_CHECK(other == own);
}

inline void sums_floats(Communicator& job, std::size_t count) {
  std::vector<float> values(count);
  std::vector<float> expected(count);
  const int sum_of_ranks = job.size() * (job.size() - 1) / 2;
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(i % 1009 + job.rank());
    expected[i] = static_cast<float>(i % 1009 * job.size() + sum_of_ranks);
  }
  job.sum_floats(values);
  BOOST_CHECK(values == expected);
}

/// The parts have different lengths, from `length` up. Among three or more, one is empty.
inline void moves_bytes(Communicator& job, std::size_t length) {
  std::vector<std::string> parts(job.size());
  for (int rank = 0; rank < job.size(); ++rank) {
    parts[rank] = bytes_of(rank, rank == 1 && job.size() > 2 ? 0 : length * (rank + 2) / 2);
  }
  const std::string& own = parts[job.rank()];
  const auto on_rank_0 = job.rank() == 0 ? parts : std::vector<std::string>{};
  BOOST_CHECK(job.all_gather(own) == parts);
  BOOST_CHECK(job.broadcast(own) == parts.front());
  BOOST_CHECK(job.gather(own) == on_rank_0);
  BOOST_CHECK(job.scatter(on_rank_0) == own);
}

inline void refuses_a_wrong_number_of_parts(Communicator& job) {
  BOOST_CHECK_THROW(job.scatter({}), Error);
  BOOST_CHECK_THROW(job.scatter(std::vector<std::string>(job.size() + 1)), Error);
  BOOST_TEST(job.broadcast("still in step") == "still in step");
}

inline void check_all(Communicator& job) {
  sums_doubles(job);
  gives_all_ranks_the_same_bits(job);
  for (const std::size_t count : {0, 1, 1'100'000}) sums_floats(job, count);
  for (const std::size_t length : {0, 1, 70'000}) moves_bytes(job, length);
  refuses_a_wrong_number_of_parts(job);
}

}  // namespace spikeguard::test::contract
