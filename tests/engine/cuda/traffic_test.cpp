// What Scanner asks of the devices, counted by the emulator.

#include <thread>

#include <boost/test/unit_test.hpp>

#include "engine/cuda/device_tensor.hpp"
#include "spikeguard/detail/step_scan.hpp"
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

BOOST_AUTO_TEST_CASE(a_tally_takes_one_copy_back_and_one_wait_which_leaves_out_the_clipping) {
  const detail::Range wide{-1e9, 1e9};
  const detail::Forecast forecast{
      .signals = 2, .own = {wide, wide}, .mean = {wide, wide}, .max_norm = 10, .may_pass = true};
  DeviceTensor sums(TestTensor(ScalarType::fp64, forecast.slots()), stream);
  DeviceTensor is_held(TestTensor(ScalarType::fp32, 1), stream);
  // The second group begins with an empty view and a repeat.
  views.insert(views.begin() + 36, {TensorView(), views[0]});
  const std::array<detail::GradientGroup, 2> groups{
      {{36, Placement::sharded, 4}, {66, Placement::sharded, 1}}};
  const std::array terms{detail::Term{0, {.place = 0}, {2}}};
  detail::StepScan scan;
  traffic = {};
  scan.start(views, groups, std::array{losses[0].view()});
  BOOST_TEST(scan.add_up(forecast, terms, 1, sums.view()));
  scan.judge(is_held.view());
  BOOST_TEST(traffic.waits == 0);
  scan.finish();
  BOOST_TEST(traffic.downloads == 1);
  BOOST_TEST(traffic.waits == 1);

  const double whole = std::sqrt((3600 / 4.0) + 6400);
  BOOST_TEST(scan.result(Placement::sharded).norm == whole);
  BOOST_TEST(scan.tally().clip_factor == detail::clip_factor(whole, 10));
  BOOST_TEST(scan.tally().sums[detail::first_signal_slot] == 5);
  BOOST_TEST(*static_cast<float*>(views[0].data) == 2, "the emulator runs only what was awaited");
  BOOST_TEST(scanner.scan(views).norm == 1000 / whole, boost::test_tools::tolerance(0.01));

  const TestStream other;
  DeviceTensor elsewhere(TestTensor(ScalarType::fp32, 1), other);
  scan.start(views, groups, std::array{elsewhere.view()});
  BOOST_TEST(!scan.add_up(forecast, terms, 1, sums.view()));
  scan.finish();
}

BOOST_AUTO_TEST_CASE(a_scan_during_a_capture_is_refused_and_queues_nothing) {
  traffic = {};
  emulator::is_capturing = true;
  const auto names_it = [](const InputError& error) {
    return std::string(error.what()).find("CUDA graph is being captured") != std::string::npos;
  };
  BOOST_CHECK_EXCEPTION(scan(), InputError, names_it);
  emulator::is_capturing = false;
  BOOST_TEST(traffic.launches + traffic.uploads + traffic.allocations == 0);
  BOOST_TEST(scan().norm == norm);
}

BOOST_AUTO_TEST_CASE(a_new_thread_makes_no_context_on_device_0) {
  const TestStream far_stream(1);
  DeviceTensor far(TestTensor(ScalarType::fp32, 16, 1), far_stream);
  emulator::devices_with_a_context.clear();
  std::thread([&] { Scanner().scan(std::array{far.view()}); }).join();
  BOOST_TEST(emulator::devices_with_a_context == std::set{1});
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
