// What Scanner asks of the devices, counted by the emulator.

#include <boost/test/unit_test.hpp>

#include "engine/cuda/device_tensor.hpp"
#include "spikeguard/scan.hpp"

namespace spikeguard {
namespace {

using emulator::traffic;
using testing::DeviceTensor;
using testing::TestStream;
using testing::TestTensor;

struct DeviceModel {
  DeviceModel() {
    for (std::size_t i = 0; i < 100; ++i) {
      gradients.emplace_back(TestTensor(testing::scalar_types[i % 4], 25, 2), stream, i % 3);
    }
    views = views_of(gradients);
    for (const double value : {2.5, 3.5}) {
      losses.emplace_back(TestTensor(ScalarType::fp32, 1, value), stream);
    }
  }

  ScanResult scan(std::size_t loss = 0) {
    return scanner.scan(views, std::array{losses[loss].view()});
  }

  static constexpr double norm = 100;
  TestStream stream;
  std::vector<DeviceTensor> gradients;
  std::vector<DeviceTensor> losses;
  std::vector<TensorView> views;
  Scanner scanner;
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_traffic, DeviceModel)

BOOST_AUTO_TEST_CASE(a_step_takes_one_copy_back_one_wait_and_no_allocation) {
  BOOST_TEST(scan().norm == norm);
  for (std::size_t step = 1; step < 20; ++step) {
    traffic = {};
    BOOST_TEST(scan(step % 2).norm == norm);
    BOOST_TEST(scanner.scalars()[0] == losses[step % 2].original.get(0));
    BOOST_TEST(traffic.launches == 2);
    scanner.zero_non_finite(views);
    scanner.scale(views, -1);
    BOOST_TEST(traffic.launches == 4);
    BOOST_TEST(traffic.uploads == 1, "the loss has moved, but the gradients have not");
    BOOST_TEST(traffic.downloads == 1);
    BOOST_TEST(traffic.waits == 1);
    BOOST_TEST(traffic.allocations == 0);
  }
}

BOOST_AUTO_TEST_CASE(an_unchanged_list_is_not_sent_again) {
  scan();
  traffic = {};
  BOOST_TEST(scan().norm == norm);
  BOOST_TEST(traffic.uploads == 0);
}

BOOST_AUTO_TEST_CASE(the_host_and_two_devices_meet_in_one_result) {
  const TestStream far_stream(1);
  TestTensor values(ScalarType::bf16, 10, 1);
  values.set(4, NAN);
  DeviceTensor far(values, far_stream);
  TestTensor near(ScalarType::fp32, 16, 1);
  const std::vector mixed{views[0], near.view(), far.view(), TensorView{}, views[0], far.view()};

  const ScanResult result = scanner.scan(mixed);
  BOOST_TEST(result.norm == std::sqrt(125));
  BOOST_TEST(result.non_finite == 1);
  BOOST_TEST(result.first_non_finite.value() == 2);
  BOOST_TEST(std::ranges::equal(scanner.norms(), std::vector{10, 4, 3, 0, 10, 3}));
  scanner.zero_non_finite(mixed);
  scanner.scale(mixed, 2);
  BOOST_TEST(scanner.scan(mixed).non_finite == 0);
  BOOST_TEST(std::ranges::equal(scanner.norms(), std::vector{20, 8, 6, 0, 20, 6}));

  int current = -1;
  cudaGetDevice(&current);
  BOOST_TEST(current == 0);
}

BOOST_AUTO_TEST_CASE(a_failure_of_any_call_is_an_error_and_the_next_scan_is_right) {
  int failures = 0;
  for (bool failed = true; failed; failures += failed ? 1 : 0) {
    scanner = Scanner();
    emulator::calls_until_failure = failures;
    try {
      scan();
      failed = false;
    } catch (const Error& error) {
      BOOST_TEST(std::string(error.what()).ends_with("injected fault"));
    }
    emulator::calls_until_failure = -1;
    BOOST_TEST(scan(1).norm == norm);
    BOOST_TEST(scanner.scalars()[0] == 3.5);
  }
  BOOST_TEST(failures > 10);
}

BOOST_AUTO_TEST_CASE(a_view_that_no_kernel_can_read_is_refused) {
  TensorView askew = views[0];
  askew.data = static_cast<char*>(askew.data) + 1;
  BOOST_CHECK_THROW(scanner.scan(std::array{askew}), InputError);
  TensorView nowhere = views[0];
  nowhere.cuda_device = 7;
  BOOST_CHECK_THROW(scanner.scan(std::array{views[1], nowhere}), Error);
  BOOST_TEST(scan().norm == norm);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
