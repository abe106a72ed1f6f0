#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"
#include "storage/files.hpp"

namespace spikeguard {

/// Throws InputError, naming `file` and the field, if both orders know a field and differ in it.
void require_same_order(const std::filesystem::path& file, const DataOrder& of_file,
                        const DataOrder& of_run);

/// How a file was saved and how it ends: all that a writer needs to add to it.
struct TextLayout {
  Encoding encoding = Encoding::utf8;
  bool crlf = false;
  bool has_header = false;
  /// The highest format version that a header gives.
  int version = 1;
  /// The last line that is kept has no newline.
  bool line_open = false;
  /// The bytes to keep. A crash left whatever follows them.
  std::uint64_t size = 0;
};

/// The one writer of an excluded-batches file. It holds a lock on it for as long as it lives.
class ExclusionFile {
 public:
  /// Opens or creates the file, and cuts off a torn last line. Throws InputError, with the file
  /// left as it was, if it is locked, damaged, unwritable or was written for another order.
  ExclusionFile(const std::filesystem::path& file, const DataOrder& order,
                Files& files = real_files());

  /// What the file held when it was opened.
  const ExclusionRecord& record() const { return record_; }
  /// The lines are on disk when this returns. Throws Error and leaves none of them if not.
  void append(std::span<const ExclusionLine> lines);

 private:
  ExclusionRecord attach();
  void write(const std::string& bytes);

  std::filesystem::path path_;
  DataOrder order_;
  Files* files_;
  std::unique_ptr<AppendFile> file_;
  TextLayout layout_;
  // The file's header lacks a field that `order_` has.
  bool knows_more_ = false;
  ExclusionRecord record_;
};

}  // namespace spikeguard
