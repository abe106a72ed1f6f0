#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <zlib.h>

#include "logs/text.hpp"

// From a file to its bytes and its lines.
namespace spikeguard::logs {

/// The sizes past which a log is refused. docs/logs.md lists them.
namespace limits {

inline constexpr std::size_t mebibyte = std::size_t{1} << 20;

inline constexpr std::size_t line_bytes = 4 * mebibyte;
inline constexpr std::size_t json_bytes = 256 * mebibyte;
inline constexpr std::size_t json_values = 10'000'000;
inline constexpr std::size_t json_depth = 64;
inline constexpr std::size_t event_bytes = 1024 * mebibyte;
inline constexpr std::size_t event_runs = 256;
inline constexpr std::size_t names = 100'000;
/// How far a log is read ahead to tell its format, and to choose its columns.
inline constexpr std::size_t head_bytes = 1 << 16;
inline constexpr std::size_t surveyed_values = 1'000'000;
/// A name with more values than this is a measurement, unless its words say otherwise.
inline constexpr std::size_t series = 256;
/// A longer name is cut short, not refused.
inline constexpr std::size_t name_bytes = 512;

}  // namespace limits

/// What the user is told about a log. Warnings wait until the columns have been announced.
class Notes {
 public:
  Notes(std::string log, std::function<void(const std::string&)> sink)
      : log_(std::move(log)), sink_(std::move(sink)) {}

  void say(const std::string& text) const {
    if (sink_) sink_(text);
  }
  /// Only the first warning of each wording is passed on.
  template <class... Values>
  void warn(fmt::format_string<Values...> message, Values&&... values) {
    if (!wordings_.insert(fmt::to_string(fmt::string_view(message))).second) return;
    const std::string text = fmt::format(message, std::forward<Values>(values)...);
    held_.push_back("Warning: " + log_ + ": " + text);
    if (released_) release();
  }
  void warn_cut_off() { warn("its end is cut off; the unfinished part was left out"); }
  void release() {
    released_ = true;
    for (const std::string& text : std::exchange(held_, {})) say(text);
  }

 private:
  std::string log_;
  std::function<void(const std::string&)> sink_;
  std::set<std::string> wordings_;
  std::vector<std::string> held_;
  bool released_ = false;
};

enum class Follow {
  no,        ///< the end of the file is the end of the log
  yes,       ///< more may come
  stopping,  ///< read what is there now, then end
};

/// A followed file was cut short, overwritten or replaced, and must be read again.
struct Rewritten : std::exception {};

/// The bytes of a file or of standard input (`-`), unzipped, and as UTF-8 if they were UTF-16.
class Input {
 public:
  Input(std::filesystem::path path, const Follow& follow);

  std::string name() const { return path_.filename(); }
  /// What has been read and not yet consumed. Valid until the next `read_more`.
  std::string_view pending() const { return std::string_view(buffer_).substr(consumed_); }
  void consume(std::size_t bytes) { consumed_ += bytes; }
  /// False if nothing more can be read now. Only a pipe that is not followed makes it wait.
  bool read_more();
  /// Reads until `bytes` are pending, and says whether they are.
  bool fill(std::size_t bytes);
  /// The first lines that `Lines` would give. Nothing is consumed.
  std::vector<std::string> first_lines();

  /// Nothing will ever be added to `pending`.
  bool ended() const { return ended_; }
  /// It ended in a place where its writer had not finished.
  bool interrupted() const { return interrupted_; }
  bool cut_off() const { return interrupted_ && (follow_ == Follow::no || !pending().empty()); }

 private:
  std::string read_chunk();
  std::string last_bytes_read() const;
  bool replaced() const;

  std::filesystem::path path_;
  const Follow& follow_;
  int file_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> stream_;  ///< owns the file
  bool regular_ = false;
  bool ended_ = false;
  bool interrupted_ = false;
  std::string last_read_;
  std::optional<Encoding> encoding_;
  std::string undecoded_;
  std::string buffer_;
  std::size_t consumed_ = 0;
};

/// The lines of a text, without terminal codes. A carriage return ends a line too, since progress
/// bars use it to draw the next one.
class Lines {
 public:
  Lines(std::unique_ptr<Input> input, Notes& notes);

  /// False if there is no whole line now. The line is valid until the next call.
  bool next(std::string_view& line);
  /// The last line's number, as an editor counts it.
  std::int64_t number() const { return number_; }
  /// The last line had no line end, so it may have been cut off.
  bool open_ended() const { return open_ended_; }
  bool ended() const { return input_->ended(); }

 private:
  std::unique_ptr<Input> input_;
  Notes& notes_;
  std::string cleaned_;
  std::size_t searched_ = 0;
  std::int64_t number_ = 0;
  char last_end_ = '\n';
  bool line_feeds_ = false;
  bool open_ended_ = false;
};

}  // namespace spikeguard::logs
