#include "logs/formats/event_scalars.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <optional>

namespace spikeguard::logs {
namespace {

// Field numbers of event.proto, summary.proto and tensor.proto.
constexpr std::uint64_t event_step = 2, event_summary = 5;
constexpr std::uint64_t summary_value = 1;
constexpr std::uint64_t value_tag = 1, value_simple = 2, value_tensor = 8;
constexpr std::uint64_t tensor_type = 1, tensor_shape = 2, tensor_content = 4, tensor_floats = 5,
                        tensor_doubles = 6, tensor_ints = 7, tensor_longs = 10, tensor_halves = 13;
constexpr std::uint64_t shape_dimension = 2, dimension_size = 1;
// Values of the DataType enumeration.
constexpr std::uint64_t type_float = 1, type_double = 2, type_int32 = 3, type_int64 = 9,
                        type_bfloat16 = 14, type_half = 19;

std::optional<std::uint64_t> take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<unsigned char>(bytes.front());
    bytes.remove_prefix(1);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

// A field's bytes are its varint, its fixed-size number, or its content less the length. A packed
// list with one element therefore looks the same as a single value.
struct WireField {
  std::uint64_t number = 0;
  std::string_view bytes;

  std::uint64_t varint() const {
    std::string_view rest = bytes;
    return take_varint(rest).value_or(0);
  }
};

bool take_field(std::string_view& message, WireField& field) {
  const auto key = take_varint(message);
  if (!key) return false;
  std::optional<std::uint64_t> size;
  std::string_view rest = message;
  switch (*key & 7) {
    case 0:
      if (take_varint(rest)) size = message.size() - rest.size();
      break;
    case 1:
      size = 8;
      break;
    case 2:
      size = take_varint(message);
      break;
    case 5:
      size = 4;
      break;
    default:
      break;
  }
  if (!size || *size > message.size()) return false;
  field = {*key >> 3, message.substr(0, *size)};
  message.remove_prefix(*size);
  return true;
}

double from_half(std::uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 0x1f);
  const auto fraction = static_cast<double>(bits & 0x3ff);
  double size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 0x1f) {
    size = fraction == 0 ? std::numeric_limits<double>::infinity() : std::nan("");
  }
  return (bits & 0x8000) != 0 ? -size : size;
}

std::optional<double> from_bits(std::uint64_t type, std::uint64_t bits) {
  switch (type) {
    case type_float:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case type_double:
      return std::bit_cast<double>(bits);
    case type_int32:
      return static_cast<std::int32_t>(bits);
    case type_int64:
      return static_cast<double>(static_cast<std::int64_t>(bits));
    case type_bfloat16:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16));
    case type_half:
      return from_half(bits);
    default:
      return std::nullopt;
  }
}

bool has_one_element(std::string_view shape) {
  for (WireField dimension; take_field(shape, dimension);) {
    if (dimension.number != shape_dimension) continue;
    WireField size;
    if (!take_field(dimension.bytes, size) || size.number != dimension_size || size.varint() != 1) {
      return false;
    }
  }
  return true;
}

std::optional<double> scalar_of_tensor(std::string_view tensor) {
  std::uint64_t type = 0;
  std::uint64_t bits = 0;  // a tensor without values holds zeros
  for (WireField field; take_field(tensor, field);) {
    const std::uint64_t number = field.number;
    if (number == tensor_type) type = field.varint();
    if (number == tensor_shape && !has_one_element(field.bytes)) return std::nullopt;
    if (number == tensor_content || number == tensor_floats || number == tensor_doubles) {
      bits = little_endian(field.bytes.substr(0, 8));
    }
    if (number == tensor_ints || number == tensor_longs || number == tensor_halves) {
      bits = field.varint();
    }
  }
  return from_bits(type, bits);
}

void add_scalar(std::string_view value, EventScalars& scalars) {
  std::string_view tag;
  std::optional<double> number;
  for (WireField field; take_field(value, field);) {
    if (field.number == value_tag) tag = field.bytes;
    if (field.number == value_tensor) number = scalar_of_tensor(field.bytes);
    if (field.number == value_simple && field.bytes.size() == 4) {
      number = from_bits(type_float, little_endian(field.bytes));
    }
  }
  if (number && !tag.empty()) scalars.values.emplace_back(tag, *number);
}

}  // namespace

EventScalars scalars_of_event(std::string_view bytes) {
  EventScalars scalars;
  for (WireField field; take_field(bytes, field);) {
    if (field.number == event_step) scalars.step = static_cast<std::int64_t>(field.varint());
    if (field.number != event_summary) continue;
    for (WireField value; take_field(field.bytes, value);) {
      if (value.number == summary_value) add_scalar(value.bytes, scalars);
    }
  }
  return scalars;
}

std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
  }
  return value;
}

}  // namespace spikeguard::logs
