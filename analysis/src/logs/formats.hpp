#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "logs/record.hpp"

// The formats: how each is recognised, and the reader that turns it into records.
namespace spikeguard::logs {

/// One format's reader.
class Source {
 public:
  virtual ~Source() = default;
  /// Overwrites `record`, or returns false if there is none now.
  virtual bool next(Record& record) = 0;
  /// After `next` returned false: there never will be one.
  virtual bool ended() const = 0;
};

/// The reader of a format that is made of lines.
class LineSource : public Source {
 public:
  LineSource(std::unique_ptr<Input> input, Context& context)
      : context_(context), lines_(std::move(input), context.notes), builder_(context) {}
  bool ended() const override { return lines_.ended(); }

 protected:
  Context& context_;
  Lines lines_;
  RecordBuilder builder_;
};

using Reader = std::unique_ptr<Source>(std::unique_ptr<Input> input, Context& context);
Reader read_table, read_json_lines, read_json_document, read_event_file, read_console, read_pattern;

struct FormatInfo {
  std::string_view flag;
  std::string_view in_words;
  Reader* read;
};

const FormatInfo& info_of(Format format);

/// Tells the format from the first bytes, and waits while a followed log is too short to tell.
std::unique_ptr<Source> open_log(const std::filesystem::path& path, Context& context);

struct TableLayout {
  /// A line feed stands for a single column.
  char delimiter = ',';
  DecimalMark mark = DecimalMark::unknown;
  std::vector<std::string> header;
  /// The lines before the first row, the header's among them. Blank ones do not count.
  std::size_t lines_above = 0;
  /// How many of loss, gradient norm and step the header names.
  int known_columns = 0;
};

/// The table that these first lines of a file begin, if they do.
std::optional<TableLayout> find_table(const std::vector<std::string>& lines);

/// JSON as logs have it, made into JSON as parsers want it.
struct JsonText {
  /// The values at the start of the text, as the elements of one array. NaN and infinity are
  /// quoted, and the brackets that a cut left open are closed after the last whole element.
  std::string array;
  bool cut_off = false;
  /// Where something other than an object or an array follows them, or the size of the text.
  std::size_t end = 0;
};

/// Throws InputError if the nesting passes the limit.
JsonText tidy_json(std::string_view text);

/// Both judge a file by its first lines or bytes.
bool looks_like_json_lines(const std::vector<std::string>& lines);
bool looks_like_json_document(std::string_view head);

/// How many of these lines have a named training loss.
std::size_t count_console_losses(const std::vector<std::string>& lines);

bool starts_event_file(std::string_view bytes);
/// TensorBoard's files in a folder and below it, sorted.
std::vector<std::filesystem::path> find_event_files(const std::filesystem::path& folder);
std::unique_ptr<Source> read_event_folder(const std::filesystem::path& folder, Context& context);

}  // namespace spikeguard::logs
