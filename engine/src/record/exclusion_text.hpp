#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "spikeguard/detail/record.hpp"

namespace spikeguard {

/// How a file was saved and how it ends: all that a writer needs to add to it.
struct TextLayout {
  enum class Encoding { utf8, utf16_little_endian, utf16_big_endian };

  Encoding encoding = Encoding::utf8;
  bool crlf = false;
  bool has_header = false;
  /// The last line that is kept has no newline.
  bool line_open = false;
  /// The bytes to keep. A crash left whatever follows them.
  std::uint64_t size = 0;
};

/// Parses the content of an excluded-batches file. Throws InputError that names the file and line.
std::pair<ExclusionRecord, TextLayout> parse_exclusions(std::string_view bytes,
                                                        const std::filesystem::path& file);

/// The bytes that add a header (unless null) and these lines to a file. Throws InputError for a
/// line that would not load again.
std::string format_exclusions(const DataOrder* header, std::span<const ExclusionLine> lines,
                              const TextLayout& layout);

}  // namespace spikeguard
