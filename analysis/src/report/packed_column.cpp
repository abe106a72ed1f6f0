#include "report/packed_column.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace spikeguard::cli {
namespace {

std::string to_base64(std::span<const std::byte> bytes) {
  constexpr std::string_view digits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text((bytes.size() + 2) / 3 * 4, '=');
  for (std::size_t at = 0; at < bytes.size(); at += 3) {
    const std::size_t count = std::min<std::size_t>(3, bytes.size() - at);
    std::uint32_t group = 0;
    for (std::size_t i = 0; i < count; ++i) {
      group |= std::to_integer<std::uint32_t>(bytes[at + i]) << (16 - 8 * i);
    }
    for (std::size_t i = 0; i <= count; ++i) {
      text[at / 3 * 4 + i] = digits[(group >> (18 - 6 * i)) & 63];
    }
  }
  return text;
}

bool fits_floats(std::span<const double> values, bool exact) {
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  double worst_error = 0;
  for (const double value : values) {
    if (!std::isfinite(value) || value == 0) continue;
    const double size = std::abs(value);
    if (size > std::numeric_limits<float>::max() || size < std::numeric_limits<float>::min()) {
      return false;
    }
    low = std::min(low, value);
    high = std::max(high, value);
    worst_error = std::max(worst_error, std::abs(static_cast<float>(value) - value));
  }
  return worst_error == 0 || (!exact && worst_error < 1e-5 * (high - low));
}

}  // namespace

Json packed_column(std::span<const double> values, bool exact) {
  if (!fits_floats(values, exact)) {
    return {{"bytes", sizeof(double)}, {"base64", to_base64(std::as_bytes(values))}};
  }
  const std::vector<float> floats(values.begin(), values.end());
  return {{"bytes", sizeof(float)}, {"base64", to_base64(std::as_bytes(std::span(floats)))}};
}

}  // namespace spikeguard::cli
