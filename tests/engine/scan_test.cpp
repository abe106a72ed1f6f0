#include "spikeguard/scan.hpp"

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include <hwy/targets.h>
#include <boost/test/unit_test.hpp>

#include "engine/support/test_tensor.hpp"
#include "scan/backends.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(gradient_scan)

using testing::is_norm_of;
using testing::non_finite_values;
using testing::TestTensor;
using testing::views_of;

template <class Check>
void on_every_target(Check check) {
  for (const std::int64_t target : scanning::cpu_targets()) {
    hwy::SetSupportedTargetsForTest(target);
    BOOST_TEST_CONTEXT(hwy::TargetName(target)) { check(); }
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <class Check>
void on_every_target_and_type(Check check) {
  on_every_target([&] {
    for (const ScalarType type : testing::scalar_types) {
      BOOST_TEST_CONTEXT("type " << static_cast<int>(type)) { check(type); }
    }
  });
}

void check_against_reference(TestTensor tensor) {
  const ScanResult result = Scanner().scan(std::vector{tensor.view()});
  BOOST_TEST(is_norm_of(result.norm, tensor.squares()),
             tensor.size() << " elements: " << result.norm << " for " << sqrtl(tensor.squares()));
  BOOST_TEST(result.non_finite == tensor.non_finite());
  BOOST_TEST(result.first_non_finite.has_value() == (tensor.non_finite() > 0));
}

BOOST_AUTO_TEST_CASE(every_length_and_alignment_gives_the_reference_norm) {
  on_every_target_and_type([](ScalarType type) {
    std::mt19937_64 random(1);
    for (std::size_t size = 0; size < 270; ++size) {
      check_against_reference(TestTensor(type, size, 0, size % 7).randomize(random));
    }
    const std::size_t piece = scanning::piece_bytes / scanning::element_bytes(type);
    for (const std::size_t size : {std::size_t{1023}, std::size_t{1057}, piece, piece + 1}) {
      check_against_reference(TestTensor(type, size, 0, 3).randomize(random));
    }
  });
}

BOOST_AUTO_TEST_CASE(a_non_finite_element_is_found_at_every_place) {
  on_every_target_and_type([](ScalarType type) {
    for (std::size_t place = 0; place < 239; ++place) {
      TestTensor tensor(type, 239, place % 2 == 0 ? 0.5 : 0);
      tensor.set(place, non_finite_values[place % 3]);
      check_against_reference(tensor);
    }
    check_against_reference(TestTensor(type, 3000, NAN));
  });
}

BOOST_AUTO_TEST_CASE(finite_values_neither_overflow_nor_underflow) {
  on_every_target([] {
    for (const double value : {1e20, 3e38, 1e-20, 1e-23, 1e-30, 1e-40, 1.5e-45, -0.0}) {
      check_against_reference(TestTensor(ScalarType::fp32, 100, value));
      check_against_reference(TestTensor(ScalarType::bf16, 100, value));
    }
    for (const double value : {300.0, 65504.0, 6e-8}) {
      check_against_reference(TestTensor(ScalarType::fp16, 1, value));
      check_against_reference(TestTensor(ScalarType::fp16, 5000, value));
    }
    for (const double value : {1e200, 1e307, 1e140, 1e-140, 1e-160, 1e-200, 1e-310, 5e-324}) {
      check_against_reference(TestTensor(ScalarType::fp64, 100, value));
    }
  });
}

BOOST_AUTO_TEST_CASE(rounding_errors_that_all_point_one_way_stay_within_the_bound) {
  on_every_target([] {
    // Each small square is just under half of the last place of a sum that began with 1.
    TestTensor tensor(ScalarType::fp32, 4096, 0.999 * 0x1p-12);
    for (std::size_t i = 0; i < 4096; ++i) {
      if (i % 1024 < 32) tensor.set(i, 1);
    }
    check_against_reference(tensor);
    check_against_reference(TestTensor(ScalarType::fp32, 300'000, 0.1));
  });
}

BOOST_AUTO_TEST_CASE(random_lists_of_any_magnitude_match_the_reference) {
  on_every_target([] {
    std::mt19937_64 random(2);
    Scanner scanner;
    for (int round = 0; round < 100; ++round) {
      std::vector<TestTensor> tensors;
      const int middle = static_cast<int>(random() % 2000) - 1040;
      for (std::size_t count = random() % 6; count > 0; --count) {
        const ScalarType type = testing::scalar_types[random() % 4];
        const int spread = static_cast<int>(random() % 40);
        const int exponent = (type == ScalarType::fp64 ? middle : middle / 8) + spread;
        tensors.emplace_back(type, random() % 700, 0, random() % 64);
        tensors.back().randomize(random, std::ldexp(1, exponent));
      }
      const ScanResult result = scanner.scan(views_of(tensors));
      long double squares = 0;
      std::int64_t non_finite = 0;
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        BOOST_TEST(is_norm_of(scanner.norms()[i], tensors[i].squares()));
        squares += tensors[i].squares();
        non_finite += tensors[i].non_finite();
      }
      BOOST_TEST(is_norm_of(result.norm, squares));
      BOOST_TEST(result.non_finite == non_finite);
    }
  });
}

BOOST_AUTO_TEST_CASE(the_first_bad_tensor_is_named_and_a_repeat_counts_once) {
  std::vector tensors{TestTensor(ScalarType::fp32, 9, 1), TestTensor(ScalarType::fp16, 0),
                      TestTensor(ScalarType::bf16, 17, 1), TestTensor(ScalarType::fp64, 2, NAN)};
  tensors[2].set(16, INFINITY);
  std::vector views = views_of(tensors);
  views.push_back(views[0]);
  views.push_back(views[2]);
  Scanner scanner;
  const ScanResult result = scanner.scan(views);
  BOOST_TEST(result.norm == 5);
  BOOST_TEST(result.non_finite == 3);
  BOOST_TEST(result.first_non_finite.value() == 2);
  BOOST_TEST(std::ranges::equal(scanner.norms(), std::vector{3, 0, 4, 0, 3, 4}));
  scanner.scale(views, 0.5);
  BOOST_TEST(tensors[0].get(8) == 0.5);
}

BOOST_AUTO_TEST_CASE(no_result_depends_on_the_threads_or_the_address) {
  std::vector<double> norms;
  for (const int threads : {1, 2, 3, 8}) {
    std::mt19937_64 random(3);
    std::vector<TestTensor> tensors;
    for (const ScalarType type : testing::scalar_types) {
      for (const std::size_t size : {150'001, 7, 30'000}) {
        tensors.push_back(TestTensor(type, size, 0, threads).randomize(random));
      }
    }
    tensors[6].set(140'000, NAN);
    Scanner scanner;
    scanner.set_threads(threads);
    BOOST_TEST(scanner.scan(views_of(tensors)).first_non_finite.value() == 6);
    scanner.zero_non_finite(views_of(tensors));
    scanner.scale(views_of(tensors), 0.3);
    const ScanResult result = scanner.scan(views_of(tensors));
    BOOST_TEST(result.non_finite == 0);
    norms.push_back(result.norm);
  }
  BOOST_TEST(std::ranges::count(norms, norms[0]) == 4);
}

BOOST_AUTO_TEST_CASE(zeroing_changes_only_the_non_finite_elements) {
  on_every_target_and_type([](ScalarType type) {
    std::mt19937_64 random(4);
    TestTensor expected = TestTensor(type, 203, 0, 1).randomize(random, 6e4);
    TestTensor tensor = expected;
    for (const std::size_t place : {0, 31, 32, 100, 201, 202}) {
      tensor.set(place, non_finite_values[place % 3]);
      expected.set(place, 0);
    }
    Scanner().zero_non_finite(std::vector{tensor.view()});
    BOOST_TEST(tensor.same_values(expected));
  });
}

BOOST_AUTO_TEST_CASE(scaling_rounds_each_product_to_nearest) {
  on_every_target_and_type([](ScalarType type) {
    std::mt19937_64 random(5);
    for (const float factor : {0.3F, 0.75F, 1e-9F, 0.0F, -3.0F}) {
      TestTensor tensor = TestTensor(type, 1003, 0, 1).randomize(random, 6e4);
      for (const std::size_t place : {0, 1, 2, 1002})
        tensor.set(place, non_finite_values[place % 3]);
      TestTensor expected = tensor;
      for (std::size_t i = 0; i < tensor.size(); ++i) expected.set(i, tensor.get(i) * factor);
      Scanner().scale(std::vector{tensor.view()}, factor);
      BOOST_TEST(tensor.same_values(expected));
    }
  });
}

BOOST_AUTO_TEST_CASE(a_factor_too_small_for_a_float_still_clips) {
  TestTensor tensor(ScalarType::fp32, 10'000, 3e38);
  const std::vector views{tensor.view()};
  Scanner scanner;
  scanner.scale(views, 1e-6 / scanner.scan(views).norm);
  BOOST_TEST(is_norm_of(scanner.scan(views).norm, 1e-12L));
}

BOOST_AUTO_TEST_CASE(scalars_come_back_as_they_are) {
  std::vector scalars{TestTensor(ScalarType::fp16, 1, -2.5), TestTensor(ScalarType::fp64, 1, 0.1),
                      TestTensor(ScalarType::bf16, 1, INFINITY)};
  Scanner scanner;
  const ScanResult result = scanner.scan({}, views_of(scalars));
  BOOST_TEST(std::ranges::equal(scanner.scalars(), std::vector<double>{-2.5, 0.1, INFINITY}));
  BOOST_TEST(result.norm == 0);
  BOOST_TEST(result.non_finite == 0);
}

BOOST_AUTO_TEST_CASE(bad_arguments_are_refused) {
  Scanner scanner;
  TestTensor pair(ScalarType::fp32, 2);
  BOOST_CHECK_THROW(scanner.set_threads(0), InputError);
  BOOST_CHECK_THROW(scanner.scan(std::vector{TensorView{.size = 1}}), InputError);
  BOOST_CHECK_THROW(scanner.scan({}, std::vector{pair.view()}), InputError);
  TensorView on_no_device = pair.view();
  on_no_device.cuda_device = std::numeric_limits<int>::max();
  BOOST_CHECK_THROW(scanner.scan(std::vector{on_no_device}), Error);
  BOOST_TEST(scanner.scan(std::vector{pair.view()}).norm == 0);
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
