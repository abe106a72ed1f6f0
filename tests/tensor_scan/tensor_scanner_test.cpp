#include "gradients/tensor_scanner.hpp"

#include <cmath>
#include <filesystem>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <boost/test/unit_test.hpp>

#include "spikeguard/errors.hpp"

namespace spikeguard {
BOOST_AUTO_TEST_SUITE(tensor_scanner)

using Tensors = std::vector<at::Tensor>;

template <class Check>
void with_and_without_kernels(Check check) {
  for (const bool use_kernels : {true, false}) {
    TensorScanner scanner(use_kernels);
    BOOST_TEST_CONTEXT("use_kernels " << use_kernels) { check(scanner); }
  }
}

at::Tensor wave(at::IntArrayRef sizes, at::ScalarType type = at::kFloat) {
  return at::arange(c10::multiply_integers(sizes), at::kDouble).cos().to(type).view(sizes).clone();
}

at::Tensor complex_wave() { return wave({9}, at::kComplexFloat).mul(c10::complex<double>(1, 2)); }

// Row 1 appears twice.
at::Tensor uncoalesced(const at::Tensor& three_rows) {
  const at::Tensor rows = at::arange(1, 4, at::kLong).remainder(2).view({1, 3});
  return at::sparse_coo_tensor(rows, three_rows, {5, three_rows.size(1)});
}

at::Tensor dense_doubles(const at::Tensor& tensor) {
  return tensor.to_dense().to(tensor.is_complex() ? at::kComplexDouble : at::kDouble, false, true);
}

double reference_norm(const at::Tensor& tensor) {
  return std::sqrt(dense_doubles(tensor).abs().square().sum().item<double>());
}

bool is_near(double value, double expected) {
  return std::abs(value - expected) <= 1e-6 * expected;
}

Tensors every_kind() {
  return {wave({0, 3}),
          wave({}),
          wave({77}, at::kHalf),
          wave({77}, at::kBFloat16),
          wave({77}, at::kDouble),
          wave({77}).to(at::kFloat8_e5m2),
          wave({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast),
          wave({6, 7}).t(),
          wave({40}).slice(0, 3, 30),
          wave({6, 7}).slice(1, 1, 6, 2),
          wave({1, 7}).expand({6, 7}),
          complex_wave(),
          complex_wave().conj(),
          complex_wave().slice(0, 0, 9, 2).conj(),
          uncoalesced(wave({3, 4})),
          uncoalesced(wave({1, 4}).expand({3, 4})),
          wave({4, 4}).mul(0).to_sparse(),
          wave({4, 4}).relu().to_sparse_csr()};
}

BOOST_AUTO_TEST_CASE(every_kind_of_tensor_has_the_norm_of_its_dense_copy_and_counts_once) {
  with_and_without_kernels([](TensorScanner& scanner) {
    const Tensors kinds = every_kind();
    Tensors tensors = kinds;
    for (const at::Tensor& kind : kinds) {
      tensors.push_back(kind.layout() == at::kStrided ? kind.detach() : kind);
    }
    tensors.emplace_back();
    const ScanResult result = scanner.scan(tensors);
    double total = 0;
    for (std::size_t i = 0; i < kinds.size(); ++i) {
      BOOST_TEST(is_near(scanner.norms()[i], reference_norm(kinds[i])), "kind " << i);
      BOOST_TEST(scanner.norms()[kinds.size() + i] == scanner.norms()[i]);
      total = std::hypot(total, reference_norm(kinds[i]));
    }
    BOOST_TEST(is_near(result.norm, total));
    BOOST_TEST(result.non_finite == 0);

    const Tensors before = every_kind();
    scanner.scale(tensors, -2);
    for (std::size_t i = 0; i < kinds.size(); ++i) {
      BOOST_TEST(dense_doubles(kinds[i]).equal(dense_doubles(before[i]).mul(-2)), "kind " << i);
    }
  });
}

BOOST_AUTO_TEST_CASE(large_and_small_values_are_finite_and_can_be_clipped) {
  with_and_without_kernels([](TensorScanner& scanner) {
    for (const auto& [type, value] : {std::pair{at::kFloat, 1e20},
                                      {at::kFloat, 3e38},
                                      {at::kFloat, 1e-30},
                                      {at::kHalf, 300},
                                      {at::kDouble, 1e200}}) {
      const Tensors tensors{at::full({100}, value, type)};
      const ScanResult result = scanner.scan(tensors);
      BOOST_TEST(is_near(result.norm, 10 * value));
      BOOST_TEST(result.non_finite == 0);
      scanner.scale(tensors, 0x1p-10 * 10 / result.norm);
      BOOST_TEST(is_near(tensors[0][0].item<double>(), 0x1p-10));
    }
  });
}

BOOST_AUTO_TEST_CASE(non_finite_elements_are_counted_named_and_zeroed) {
  with_and_without_kernels([](TensorScanner& scanner) {
    const at::Tensor whole = at::full({4, 2}, 1, at::kFloat);
    whole[1].fill_(NAN);
    const at::Tensor rows = at::full({3, 1}, 3e38, at::kFloat);  // Their sum overflows.
    rows[1].fill_(2);
    const Tensors tensors{at::Tensor(), at::full({3}, 1, at::kHalf), whole.select(1, 0),
                          at::full({5}, -INFINITY, at::kBFloat16), uncoalesced(rows)};
    ScanResult result = scanner.scan(tensors);
    BOOST_TEST(result.non_finite == 7);
    BOOST_TEST(result.first_non_finite.value() == 2);
    BOOST_TEST(is_near(result.norm, std::sqrt(10)));

    const std::int64_t version = tensors[3]._version();
    scanner.zero_non_finite(tensors);
    result = scanner.scan(tensors);
    BOOST_TEST(result.non_finite == 0);
    BOOST_TEST(is_near(result.norm, std::sqrt(10)));
    BOOST_TEST(tensors[3]._version() > version);
    BOOST_TEST(std::isnan(whole[1][1].item<double>()), "the gap in a strided view was written");
  });
}

BOOST_AUTO_TEST_CASE(scaling_is_bit_equal_to_torch) {
  with_and_without_kernels([](TensorScanner& scanner) {
    for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}) {
      const Tensors tensors{wave({1001}, type)};
      const at::Tensor expected = tensors[0].mul(0.123456789);
      scanner.scale(tensors, 0.123456789);
      BOOST_TEST(tensors[0].equal(expected), type);
    }
  });
}

BOOST_AUTO_TEST_CASE(a_large_tensor_is_scanned_on_the_threads_that_torch_already_has) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  at::set_num_threads(2);
  const Tensors tensors{wave({2100, 2100})};
  const double expected = reference_norm(tensors[0]);
  const auto before = threads();
  with_and_without_kernels([&](TensorScanner& scanner) {
    BOOST_TEST(is_near(scanner.scan(tensors).norm, expected));
    BOOST_TEST(threads() == before);
  });
}

BOOST_AUTO_TEST_CASE(scalars_of_any_type_come_back) {
  with_and_without_kernels([](TensorScanner& scanner) {
    const Tensors scalars{at::full({}, 1.25, at::kFloat).set_requires_grad(true).mul(2),
                          at::full({1, 1}, 123456789012, at::kLong), at::full({}, true, at::kBool),
                          at::full({1}, INFINITY, at::kHalf),
                          at::full({}, 3, at::kFloat)._neg_view()};
    BOOST_TEST(scanner.scan({}, scalars).non_finite == 0);
    BOOST_TEST(std::ranges::equal(scanner.scalars(),
                                  std::vector<double>{2.5, 123456789012, 1, INFINITY, -3}));
    BOOST_CHECK_THROW(scanner.scan({}, Tensors{wave({2})}), InputError);
    BOOST_CHECK_THROW(scanner.scan({}, Tensors(1)), InputError);
  });
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard
