#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"
#include "storage/files.hpp"
#include "storage/writer_lock.hpp"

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

/// The one writer of an excluded-batches file. It holds the file's lock for as long as it lives.
/// An editor ignores that, so the writer remembers the lines that it has loaded or added, and puts
/// back those that the file loses.
class ExclusionFile {
 public:
  /// Opens or creates the file, and cuts off a torn last line. Throws InputError, with the file
  /// left as it was, if it is locked, damaged, unwritable or was written for another order.
  /// `tell` hears of each later repair.
  ExclusionFile(
      std::filesystem::path file, const DataOrder& order, Files& files = real_files(),
      std::function<void(std::string_view)> tell = [](std::string_view) {});

  /// What the file held when it was opened.
  const ExclusionRecord& record() const { return record_; }
  /// What the data shows of its order. The header gets it with the first line, if there is none
  /// yet.
  void learn_order(const DataOrder& order) { shown_order_ = order; }
  /// The lines are on disk when this returns. Throws Error and leaves none of them if not.
  void append(std::span<const ExclusionLine> lines);
  /// The lock is held and all lines are on disk when this returns. Throws Error if not.
  void secure();

 private:
  std::unique_ptr<AppendFile> open_file();
  void go_on_with(std::unique_ptr<AppendFile> file, std::string bytes, ExclusionRecord& found,
                  TextLayout layout);
  void repair();
  void put_shown_order_in_header();
  std::filesystem::path start_over(std::string_view old_bytes,
                                   std::span<const ExclusionLine> lines);
  void write_anew(std::span<const ExclusionLine> lines);
  void write(std::span<const ExclusionLine> lines);

  std::filesystem::path path_;
  DataOrder order_;
  std::optional<DataOrder> shown_order_;
  Files* files_;
  std::function<void(std::string_view)> tell_;
  std::optional<WriterLock> lock_;
  // Null while a repair is unfinished.
  std::unique_ptr<AppendFile> file_;
  // The file as this writer left it.
  std::string bytes_;
  TextLayout layout_;
  // The file's header lacks a field that `order_` has.
  bool knows_more_ = false;
  ExclusionRecord record_;
  // Those of `record_` and of `append`. What an editor adds is for the next start.
  std::vector<ExclusionLine> acted_on_;
};

}  // namespace spikeguard
