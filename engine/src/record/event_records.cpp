#include "record/event_records.hpp"

#include <bit>

#include "spikeguard/detail/text.hpp"
#include "storage/little_endian.hpp"
#include "support/crc32c.hpp"

namespace spikeguard {
namespace {

// Field numbers and enum values of TensorBoard's event.proto, summary.proto and tensor.proto.
namespace event_proto {
constexpr unsigned wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7;
constexpr unsigned session_status = 1, status_start = 1;
constexpr unsigned summary_value = 1;
constexpr unsigned tag = 1, simple_value = 2, tensor = 8, metadata = 9;
constexpr unsigned plugin_data = 1, plugin_name = 1;
constexpr unsigned dtype = 1, tensor_shape = 2, string_val = 8, dtype_string = 7;
}  // namespace event_proto

class ProtoMessage {
 public:
  ProtoMessage& integer(unsigned field, std::uint64_t value) {
    put_varint(field << 3);
    put_varint(value);
    return *this;
  }
  ProtoMessage& float64(unsigned field, double value) {
    put_varint(field << 3 | 1);
    put_little_endian(bytes_, std::bit_cast<std::uint64_t>(value));
    return *this;
  }
  ProtoMessage& float32(unsigned field, float value) {
    put_varint(field << 3 | 5);
    put_little_endian(bytes_, std::bit_cast<std::uint32_t>(value));
    return *this;
  }
  ProtoMessage& text(unsigned field, std::string_view value) {
    put_varint(field << 3 | 2);
    put_varint(value.size());
    bytes_ += value;
    return *this;
  }
  ProtoMessage& message(unsigned field, const ProtoMessage& value) {
    return text(field, value.bytes_);
  }

  std::string as_record() const {
    std::string record;
    put_little_endian<std::uint64_t>(record, bytes_.size());
    put_little_endian(record, masked_crc32c(record));
    record += bytes_;
    put_little_endian(record, masked_crc32c(bytes_));
    return record;
  }

 private:
  void put_varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_ += static_cast<char>((value & 0x7f) | 0x80);
    bytes_ += static_cast<char>(value);
  }

  std::string bytes_;
};

// Every event begins so, which puts its step at a fixed place.
ProtoMessage proto_event_at(std::int64_t batch, double time) {
  return ProtoMessage()
      .float64(event_proto::wall_time, time)
      .integer(event_proto::step, static_cast<std::uint64_t>(batch));
}

std::int64_t step_of_proto_event(std::string_view event) {
  constexpr std::size_t step_at = 1 + sizeof(double) + 1;
  std::uint64_t step = 0;
  for (std::size_t at = step_at, shift = 0; at < event.size() && shift < 64; ++at, shift += 7) {
    step |= static_cast<std::uint64_t>(event[at] & 0x7f) << shift;
    if ((event[at] & 0x80) == 0) break;
  }
  return static_cast<std::int64_t>(step);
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

std::size_t size_of_records_before(std::string_view bytes, std::int64_t batch) {
  constexpr std::size_t length_size = sizeof(std::uint64_t);
  constexpr std::size_t crc_size = sizeof(std::uint32_t);
  constexpr std::size_t frame_size = length_size + 2 * crc_size;
  std::string_view rest = bytes;
  const auto is_intact = [&rest](std::size_t at, std::size_t size) {
    return masked_crc32c(rest.substr(at, size)) ==
           get_little_endian<std::uint32_t>(rest, at + size);
  };
  while (rest.size() >= frame_size && is_intact(0, length_size)) {
    const auto size = get_little_endian<std::uint64_t>(rest);
    if (size > rest.size() - frame_size || !is_intact(length_size + crc_size, size)) break;
    if (step_of_proto_event(rest.substr(length_size + crc_size, size)) >= batch) break;
    rest.remove_prefix(frame_size + size);
  }
  return bytes.size() - rest.size();
}

}  // namespace spikeguard
