#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace spikeguard {

/// Users' text made safe to show: the bytes of control characters, of marks that change the
/// direction of text, and of broken UTF-8 become `\xNN`.
std::string printable(std::string_view text);
/// JSON that means the same, with those characters as `\uNNNN`.
std::string printable_json(std::string_view json);
/// `printable`, cut off after about `length` bytes.
std::string excerpt(std::string_view text, std::size_t length = 60);
std::size_t count_characters(std::string_view text);

/// "rank 1", or "ranks 0-3, 7", from sorted ranks. A long list is cut off, with its count.
std::string name_ranks(std::span<const int> ranks);

/// A CSV cell that a spreadsheet takes as text, never as a formula.
std::string csv_text(std::string_view text);

/// The number that `digits` spells; empty for a sign, any other character or an overflow.
std::optional<std::int64_t> parse_digits(std::string_view digits);

enum class Encoding { utf8, utf16_little_endian, utf16_big_endian };

struct ByteOrderMark {
  Encoding encoding = Encoding::utf8;
  /// 0 if the text has none.
  std::size_t size = 0;
};

ByteOrderMark byte_order_mark(std::string_view bytes);
/// Broken UTF-16 becomes U+FFFD, and UTF-8 is passed on unchecked.
std::string to_utf8(std::string_view bytes, Encoding encoding);
std::string from_utf8(std::string_view text, Encoding encoding);
/// The size of a piece of UTF-16, less a last character that the next piece has to complete.
std::size_t size_of_whole_utf16(std::string_view bytes, Encoding encoding);

/// A small file that an editor may have saved with a byte order mark or as UTF-16, as UTF-8.
std::string to_plain_utf8(std::string_view bytes);

/// A file of up to 64 MiB through `to_plain_utf8`. Throws InputError with the path and the reason.
std::string read_text_file(const std::filesystem::path& file);
/// After a crash at any moment, `file` has its old content or all of the new. Throws Error.
void replace_file(const std::filesystem::path& file, std::string_view content);
/// Returns when the names in the folder of `file` are on disk. Throws Error.
void sync_name(const std::filesystem::path& file);

}  // namespace spikeguard
