#include "record/exclusion_text.hpp"

#include <algorithm>
#include <cstddef>

#include <fmt/format.h>

#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"
#include "support/json_flaw.hpp"

namespace spikeguard {
namespace {

constexpr int exclusions_version = 1;
constexpr std::string_view header_opening = R"({"type":"header",)";
// No header is longer. More NULs than this once held lines, so they are damage.
constexpr std::size_t longest_torn_header = 512;

TextLayout::Encoding encoding_by_mark(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe")) return TextLayout::Encoding::utf16_little_endian;
  if (bytes.starts_with("\xfe\xff")) return TextLayout::Encoding::utf16_big_endian;
  return TextLayout::Encoding::utf8;
}

std::string encode_ascii(std::string_view ascii, TextLayout::Encoding encoding) {
  std::string bytes;
  for (const char c : ascii) {
    if (encoding == TextLayout::Encoding::utf16_big_endian) bytes += '\0';
    bytes += c;
    if (encoding == TextLayout::Encoding::utf16_little_endian) bytes += '\0';
  }
  return bytes;
}

// The size without trailing NULs, and without half a UTF-16 unit.
std::size_t size_without_padding(std::string_view bytes, TextLayout::Encoding encoding) {
  const std::string nul = encode_ascii(std::string(1, '\0'), encoding);
  bytes.remove_suffix(bytes.size() % nul.size());
  while (bytes.ends_with(nul)) bytes.remove_suffix(nul.size());
  return bytes.size();
}

std::size_t start_of_last_line(std::string_view bytes, TextLayout::Encoding encoding) {
  const std::string newline = encode_ascii("\n", encoding);
  while (!bytes.empty() && !bytes.ends_with(newline)) bytes.remove_suffix(newline.size());
  return bytes.size();
}

// Somebody else's one-line file must not pass for a torn header, or it would be overwritten.
bool is_torn_line(std::string_view text, bool after_header) {
  const bool ours =
      after_header || header_opening.starts_with(text.substr(0, header_opening.size()));
  const auto flaw = find_json_flaw(text);
  return ours && text.starts_with('{') && flaw && flaw->ends_early;
}

// A later header may add fields that the first did not know.
void read_header_fields(const Fields& header, DataOrder& order) {
  header.version(exclusions_version);
  for (const auto& [key, member] : data_order_fields) {
    if (!header.has(key)) continue;
    if (order.*member && order.*member != header.integer(key)) {
      header.refuse(key, fmt::format("{}, as in the header above", *(order.*member)));
    }
    order.*member = header.integer(key);
  }
}

void read_exclusion_line(std::string_view text, ExclusionRecord& record, TextLayout& layout) {
  const Json json = parse_json(text, "it");
  if (json.is_object() && json.contains("type") && json["type"] == "header") {
    read_header_fields(Fields(json), record.order);
    layout.has_header = true;
  } else if (layout.has_header) {
    record.exclusions.add(line_from_json(json));
  } else {
    throw InputError(
        fmt::format("an excluded-batches file begins with the line {}\"version\":{}}}, not with {}",
                    header_opening, exclusions_version, excerpt(text)));
  }
}

}  // namespace

std::pair<ExclusionRecord, TextLayout> parse_exclusions(std::string_view bytes,
                                                        const std::filesystem::path& file) {
  ExclusionRecord record;
  TextLayout layout{.encoding = encoding_by_mark(bytes)};
  layout.size = size_without_padding(bytes, layout.encoding);
  const std::string text = to_plain_utf8(bytes.substr(0, layout.size));
  layout.crlf = text.find("\r\n") != std::string::npos;

  std::size_t number = 1;
  const auto at_line = [&](std::string_view message) {
    return fmt::format("{}, line {}: {}", printable(file.native()), number, message);
  };
  std::string_view torn;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    const bool ended = line.size() < rest.size();
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    if (!ended && is_torn_line(line, layout.has_header)) {
      torn = line;
      layout.size = start_of_last_line(bytes.substr(0, layout.size), layout.encoding);
      break;
    }
    try {
      if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
        read_exclusion_line(line, record, layout);
      }
    } catch (const InputError& error) {
      throw InputError(at_line(error.what()));
    }
    layout.line_open = !ended;
    if (ended) ++number;
  }

  const std::size_t lost = bytes.size() - layout.size;
  if (!layout.has_header && lost > longest_torn_header) {
    throw InputError(at_line(fmt::format("it is damaged: {} bytes hold no header", lost)));
  }
  if (lost > 0) {
    record.warnings.push_back(at_line(
        fmt::format("left out a torn last line, as an interrupted write leaves it: {}",
                    torn.empty() ? fmt::format("{} bytes of padding", lost) : excerpt(torn, 120))));
  } else if (!layout.has_header && !bytes.empty()) {
    record.warnings.push_back(fmt::format("{} has only blank lines", printable(file.native())));
  }
  // A byte order mark goes with a torn first line.
  if (layout.size == 0) layout = {};
  return {std::move(record), layout};
}

std::string format_exclusions(const DataOrder* header, std::span<const ExclusionLine> lines,
                              const TextLayout& layout) {
  const std::string_view newline = layout.crlf ? "\r\n" : "\n";
  std::string text(layout.line_open ? newline : "");
  const auto add = [&](const Json& json) {
    // As ASCII, a line suits whichever encoding an editor chose, and is safe on a terminal.
    text += json.dump(-1, ' ', true, Json::error_handler_t::replace);
    text += newline;
  };
  if (header != nullptr) {
    Json json = {{"type", "header"}, {"version", exclusions_version}};
    for (const auto& [key, member] : data_order_fields) {
      if (header->*member) json[key] = *(header->*member);
    }
    add(json);
  }
  for (const ExclusionLine& line : lines) {
    const Json json = line_to_json(line);
    line_from_json(json);
    add(json);
  }
  return encode_ascii(text, layout.encoding);
}

}  // namespace spikeguard
