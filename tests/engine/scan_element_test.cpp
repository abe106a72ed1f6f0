#include <cmath>
#include <cstdint>

#include <boost/test/unit_test.hpp>

#include "scan/element.hpp"

namespace spikeguard::scanning {
BOOST_AUTO_TEST_SUITE(scan_element)

// A positive 16-bit float by the standard's formula. Infinity comes out as the next power of two.
double by_definition(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const int fraction = bits % (1 << fraction_bits);
  if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
  return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
}

template <class Format>
void check_every_value(int fraction_bits, int bias) {
  int wrong = 0;
  for (std::uint16_t bits = 0; bits < Format::exponent; ++bits) {
    const double value = by_definition(bits, fraction_bits, bias);
    const auto tie = static_cast<float>((value + by_definition(bits + 1, fraction_bits, bias)) / 2);
    wrong += Format::decode(bits) != value || Format::decode(bits | 0x8000) != -value;
    wrong += Format::encode(static_cast<float>(-value)) != (bits | 0x8000);
    wrong += Format::encode(std::nextafter(tie, 0.0F)) != bits;
    wrong += Format::encode(tie) != bits + bits % 2;
    wrong += Format::encode(std::nextafter(tie, INFINITY)) != bits + 1;
    wrong += !is_finite<Format>(bits);
  }
  for (std::uint16_t bits = Format::exponent + 1; bits < 0x8000; ++bits) {
    wrong += is_finite<Format>(bits) || !std::isnan(Format::decode(bits));
  }
  BOOST_TEST(wrong == 0);
  BOOST_TEST(Format::decode(Format::encode(-INFINITY)) == -INFINITY);
  BOOST_TEST(std::isnan(Format::decode(Format::encode(Fp32::decode(0x7f80'0001)))));
  BOOST_TEST(std::isnan(Format::decode(Format::encode(Fp32::decode(0xffff'ffff)))));
}

BOOST_AUTO_TEST_CASE(every_fp16_converts_and_rounds_to_even) { check_every_value<Fp16>(10, 15); }
BOOST_AUTO_TEST_CASE(every_bf16_converts_and_rounds_to_even) { check_every_value<Bf16>(7, 127); }

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::scanning
