#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "scan/element.hpp"
#include "spikeguard/scan.hpp"

namespace spikeguard::testing {

inline constexpr std::array scalar_types{ScalarType::fp32, ScalarType::fp64, ScalarType::fp16,
                                         ScalarType::bf16};
inline constexpr std::array non_finite_values{std::numeric_limits<double>::quiet_NaN(),
                                              std::numeric_limits<double>::infinity(),
                                              -std::numeric_limits<double>::infinity()};

/// Elements of any type in host memory, `offset` bytes into an allocation that ends with them.
class TestTensor {
 public:
  TestTensor(ScalarType type, std::size_t size, double value = 0, std::size_t offset = 0)
      : type_(type),
        size_(size),
        offset_(offset),
        bytes_(offset + size * scanning::element_bytes(type)) {
    for (std::size_t i = 0; i < size; ++i) set(i, value);
  }

  /// Uniform between `-spread` and `spread`.
  TestTensor& randomize(std::mt19937_64& random, double spread = 1) {
    for (std::size_t i = 0; i < size_; ++i) {
      set(i, spread * (static_cast<double>(random() >> 11) * 0x1p-52 - 1));
    }
    return *this;
  }

  void set(std::size_t index, double value) {
    scanning::with_format(type_, [&](auto format) {
      const auto bits = format.encode(static_cast<typename decltype(format)::Real>(value));
      std::memcpy(&bytes_[offset_ + index * sizeof bits], &bits, sizeof bits);
    });
  }

  double get(std::size_t index) const {
    return scanning::with_format(type_, [&](auto format) -> double {
      typename decltype(format)::Bits bits;
      std::memcpy(&bits, &bytes_[offset_ + index * sizeof bits], sizeof bits);
      return format.decode(bits);
    });
  }

  /// The reference: the squares of the finite elements, added one by one in long double.
  long double squares() const {
    long double sum = 0;
    for (std::size_t i = 0; i < size_; ++i) {
      const long double value = get(i);
      if (std::isfinite(value)) sum += value * value;
    }
    return sum;
  }

  std::int64_t non_finite() const {
    std::int64_t count = 0;
    for (std::size_t i = 0; i < size_; ++i) count += std::isfinite(get(i)) ? 0 : 1;
    return count;
  }

  /// Whether both hold the same values. All NaNs are the same.
  bool same_values(const TestTensor& other) const {
    for (std::size_t i = 0; i < size_; ++i) {
      if (get(i) != other.get(i) && !(std::isnan(get(i)) && std::isnan(other.get(i)))) return false;
    }
    return true;
  }

  std::size_t size() const { return size_; }
  TensorView view() { return {.data = bytes_.data() + offset_, .size = size_, .type = type_}; }

 private:
  ScalarType type_;
  std::size_t size_;
  std::size_t offset_;
  std::vector<std::byte> bytes_;
};

inline std::vector<TensorView> views_of(std::vector<TestTensor>& tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (TestTensor& tensor : tensors) views.push_back(tensor.view());
  return views;
}

/// Whether `norm` is the root of `squares` to one part in a million. A NaN is not.
inline bool is_norm_of(double norm, long double squares) {
  const long double expected = std::sqrt(squares);
  const long double last_place = std::numeric_limits<double>::denorm_min();
  return std::abs(norm - expected) <= 1e-6L * expected + (squares > 0 ? last_place : 0);
}

}  // namespace spikeguard::testing
