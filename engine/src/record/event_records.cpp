#include "record/event_records.hpp"

#include <bit>
#include <optional>

#include <Eigen/Core>
#include <boost/crc.hpp>
#include <boost/endian/arithmetic.hpp>

#include "spikeguard/detail/event_file.hpp"
#include "spikeguard/detail/text.hpp"
#include "storage/files.hpp"

namespace spikeguard {
namespace {

using boost::endian::little_uint32_t;
using boost::endian::little_uint64_t;

// Field numbers and enum values of TensorBoard's event.proto, summary.proto and tensor.proto.
namespace event_proto {
constexpr unsigned wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7;
constexpr unsigned session_status = 1, status_start = 1;
constexpr unsigned summary_value = 1;
constexpr unsigned tag = 1, simple_value = 2, tensor = 8, metadata = 9;
constexpr unsigned plugin_data = 1, plugin_name = 1;
constexpr unsigned dtype = 1, tensor_shape = 2, tensor_content = 4, float_val = 5, double_val = 6,
                   int_val = 7, string_val = 8, int64_val = 10, half_val = 13;
constexpr unsigned shape_dimension = 2, dimension_size = 1;
constexpr unsigned dtype_float = 1, dtype_double = 2, dtype_int32 = 3, dtype_string = 7,
                   dtype_int64 = 9, dtype_bfloat16 = 14, dtype_half = 19;
}  // namespace event_proto

// What follows a field's key. Protobuf's own library is not used, since every program that links
// the engine would have to link it too, beside the copy in LibTorch.
enum WireType : unsigned { wire_varint = 0, wire_64_bits = 1, wire_sized = 2, wire_32_bits = 5 };

// CRC-32C, rotated and offset as the format asks.
std::uint32_t record_checksum(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr(static_cast<std::uint32_t>(crc.checksum()), 15) + 0xa282ead8U;
}

struct RecordHead {
  little_uint64_t event_size;
  little_uint32_t checksum;
};

class ProtoMessage {
 public:
  ProtoMessage& integer(unsigned field, std::uint64_t value) {
    put_varint(field << 3 | wire_varint);
    put_varint(value);
    return *this;
  }
  ProtoMessage& float64(unsigned field, double value) {
    put_varint(field << 3 | wire_64_bits);
    bytes_ += bytes_of<boost::endian::little_float64_t>(value);
    return *this;
  }
  ProtoMessage& float32(unsigned field, float value) {
    put_varint(field << 3 | wire_32_bits);
    bytes_ += bytes_of<boost::endian::little_float32_t>(value);
    return *this;
  }
  ProtoMessage& text(unsigned field, std::string_view value) {
    put_varint(field << 3 | wire_sized);
    put_varint(value.size());
    bytes_ += value;
    return *this;
  }
  ProtoMessage& message(unsigned field, const ProtoMessage& value) {
    return text(field, value.bytes_);
  }

  std::string as_record() const {
    std::string record = bytes_of<little_uint64_t>(bytes_.size());
    record.reserve(EventRecord::frame_size + bytes_.size());
    record += bytes_of<little_uint32_t>(record_checksum(record));
    record += bytes_;
    record += bytes_of<little_uint32_t>(record_checksum(bytes_));
    return record;
  }

 private:
  void put_varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_ += static_cast<char>((value & 0x7f) | 0x80);
    bytes_ += static_cast<char>(value);
  }

  std::string bytes_;
};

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

// A field's bytes are its varint, its fixed-size number, or its content less the size. A packed
// list with one element therefore looks the same as a single value.
struct ProtoField {
  std::uint64_t number = 0;
  std::string_view bytes;

  std::uint64_t varint() const {
    std::string_view rest = bytes;
    return take_varint(rest).value_or(0);
  }
};

bool take_field(std::string_view& message, ProtoField& field) {
  const auto key = take_varint(message);
  if (!key) return false;
  const std::uint64_t type = *key & 7;
  std::optional<std::uint64_t> size;
  if (std::string_view rest = message; type == wire_varint && take_varint(rest)) {
    size = message.size() - rest.size();
  }
  if (type == wire_64_bits) size = 8;
  if (type == wire_sized) size = take_varint(message);
  if (type == wire_32_bits) size = 4;
  if (!size || *size > message.size()) return false;
  field = {*key >> 3, message.substr(0, *size)};
  message.remove_prefix(*size);
  return true;
}

ProtoMessage proto_event_at(std::int64_t batch, double time) {
  return ProtoMessage()
      .float64(event_proto::wall_time, time)
      .integer(event_proto::step, static_cast<std::uint64_t>(batch));
}

ProtoMessage proto_text_value(std::string_view tag, std::string_view text) {
  // TensorBoard renders Markdown. Indented, the text is a code block and stays as it is.
  const auto tensor = ProtoMessage()
                          .integer(event_proto::dtype, event_proto::dtype_string)
                          .message(event_proto::tensor_shape, {})
                          .text(event_proto::string_val, "    " + printable(text));
  const auto plugin = ProtoMessage().text(event_proto::plugin_name, "text");
  return ProtoMessage()
      .text(event_proto::tag, tag)
      .message(event_proto::tensor, tensor)
      .message(event_proto::metadata, ProtoMessage().message(event_proto::plugin_data, plugin));
}

std::int64_t step_of_event(std::string_view event) {
  for (ProtoField field; take_field(event, field);) {
    if (field.number == event_proto::step) return static_cast<std::int64_t>(field.varint());
  }
  return 0;
}

std::optional<double> scalar_from_bits(std::uint64_t dtype, std::uint64_t bits) {
  switch (dtype) {
    case event_proto::dtype_float:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case event_proto::dtype_double:
      return std::bit_cast<double>(bits);
    case event_proto::dtype_int32:
      return static_cast<std::int32_t>(bits);
    case event_proto::dtype_int64:
      return static_cast<double>(static_cast<std::int64_t>(bits));
    case event_proto::dtype_bfloat16:
      return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16));
    case event_proto::dtype_half:
      return Eigen::numext::bit_cast<Eigen::half>(static_cast<std::uint16_t>(bits));
    default:
      return std::nullopt;
  }
}

bool has_one_element(std::string_view shape) {
  for (ProtoField dimension, size; take_field(shape, dimension);) {
    if (dimension.number != event_proto::shape_dimension) continue;
    if (!take_field(dimension.bytes, size) || size.number != event_proto::dimension_size ||
        size.varint() != 1) {
      return false;
    }
  }
  return true;
}

std::optional<double> scalar_of_tensor(std::string_view tensor) {
  std::uint64_t dtype = 0;
  std::uint64_t bits = 0;  // a tensor without values holds zeros
  for (ProtoField field; take_field(tensor, field);) {
    const auto is = [&](auto... numbers) { return ((field.number == numbers) || ...); };
    if (is(event_proto::dtype)) dtype = field.varint();
    if (is(event_proto::tensor_shape) && !has_one_element(field.bytes)) return std::nullopt;
    if (is(event_proto::tensor_content, event_proto::float_val, event_proto::double_val)) {
      bits = from_bytes<little_uint64_t>(field.bytes);
    }
    if (is(event_proto::int_val, event_proto::int64_val, event_proto::half_val)) {
      bits = field.varint();
    }
  }
  return scalar_from_bits(dtype, bits);
}

void add_scalar(std::string_view value, EventScalars& scalars) {
  std::string_view tag;
  std::optional<double> number;
  for (ProtoField field; take_field(value, field);) {
    if (field.number == event_proto::tag) tag = field.bytes;
    if (field.number == event_proto::tensor) number = scalar_of_tensor(field.bytes);
    if (field.number == event_proto::simple_value && field.bytes.size() == sizeof(float)) {
      number = from_bytes<boost::endian::little_float32_t>(field.bytes).value();
    }
  }
  if (number && !tag.empty()) scalars.values.emplace_back(tag, *number);
}

}  // namespace

std::string opening_records(std::int64_t batch, double time) {
  const auto start = ProtoMessage().integer(event_proto::session_status, event_proto::status_start);
  return proto_event_at(0, time).text(event_proto::file_version, "brain.Event:2").as_record() +
         proto_event_at(batch, time).message(event_proto::session_log, start).as_record();
}

std::string row_record(const LogRow& row, double time) {
  ProtoMessage summary;
  for (const auto& [name, value] : row.values) {
    summary.message(event_proto::summary_value,
                    ProtoMessage()
                        .text(event_proto::tag, printable(name))
                        .float32(event_proto::simple_value, static_cast<float>(value)));
  }
  if (!row.events.empty()) {
    summary.message(event_proto::summary_value, proto_text_value("events", row.events));
  }
  return proto_event_at(row.batch, time).message(event_proto::summary, summary).as_record();
}

EventRecord first_record(std::string_view bytes) {
  using enum EventRecord::State;
  if (bytes.size() < sizeof(RecordHead)) return {no_size};
  const auto head = from_bytes<RecordHead>(bytes);
  if (head.checksum != record_checksum(bytes.substr(0, sizeof head.event_size))) return {bad_size};
  const std::uint64_t size = head.event_size;
  if (bytes.size() < EventRecord::frame_size || bytes.size() - EventRecord::frame_size < size) {
    return {unfinished, size};
  }
  const std::string_view event = bytes.substr(sizeof head, size);
  const auto checksum = from_bytes<little_uint32_t>(bytes.substr(sizeof head + size));
  return {checksum == record_checksum(event) ? intact : bad_event, size, event};
}

std::size_t size_of_records_before(std::string_view bytes, std::int64_t batch) {
  for (std::size_t size = 0;;) {
    const EventRecord record = first_record(bytes.substr(size));
    if (record.state != EventRecord::State::intact || step_of_event(record.event) >= batch) {
      return size;
    }
    size += EventRecord::frame_size + record.event_size;
  }
}

EventScalars scalars_of_event(std::string_view event) {
  EventScalars scalars;
  for (ProtoField field; take_field(event, field);) {
    if (field.number == event_proto::step) scalars.step = static_cast<std::int64_t>(field.varint());
    if (field.number == event_proto::wall_time) {
      scalars.wall_time = from_bytes<boost::endian::little_float64_t>(field.bytes).value();
    }
    if (field.number != event_proto::summary) continue;
    for (ProtoField value; take_field(field.bytes, value);) {
      if (value.number == event_proto::summary_value) add_scalar(value.bytes, scalars);
    }
  }
  return scalars;
}

}  // namespace spikeguard
