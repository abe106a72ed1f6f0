#include "logs/input.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace spikeguard::logs {
namespace {

// Removes a byte order mark. `start` has four bytes or more, unless the text is shorter.
Encoding take_encoding(std::string& start) {
  const ByteOrderMark mark = byte_order_mark(start);
  start.erase(0, mark.size);
  if (mark.size > 0 || start.size() < 4) return mark.encoding;
  // Without a mark, UTF-16 shows by the zero in every other byte.
  const auto zeros_at = [&](std::size_t i) {
    return start[i] == 0 && start[i + 2] == 0 && start[1 - i] != 0 && start[3 - i] != 0;
  };
  if (zeros_at(0)) return Encoding::utf16_big_endian;
  return zeros_at(1) ? Encoding::utf16_little_endian : Encoding::utf8;
}

std::string_view without_terminal_codes(std::string_view line, std::string& storage) {
  const auto ordinary = [](char c) {
    return (static_cast<unsigned char>(c) >= ' ' || c == '\t') && c != '\xc2' && c != '\xef';
  };
  if (std::ranges::all_of(line, ordinary)) return line;
  // Escape sequences, other control characters, and the byte order mark of an appended file.
  static const Regex codes(
      R"(\x1b(\[[ -?]*.?|\][^\a\x1b]*|\(?.?)|[\x00-\x08\x0a-\x1a\x1c-\x1f]+|\xef\xbb\xbf)");
  static const Regex no_break_space(R"(\xc2\xa0)");
  storage = line;
  RE2::GlobalReplace(&storage, codes, "");
  RE2::GlobalReplace(&storage, no_break_space, " ");
  return storage;
}

}  // namespace

Input::Input(std::filesystem::path path, const Follow& follow)
    : path_(std::move(path)),
      follow_(follow),
      file_(path_ == "-" ? ::dup(STDIN_FILENO) : ::open(path_.c_str(), O_RDONLY | O_CLOEXEC)),
      stream_(gzdopen(file_, "rb"), gzclose) {
  if (!stream_) fail("cannot open it: {}", std::generic_category().message(errno));
  std::error_code unknown;
  regular_ = path_ != "-" && is_regular_file(path_, unknown);
}

bool Input::fill(std::size_t bytes) {
  while (pending().size() < bytes) {
    if (!read_more()) return false;
  }
  return true;
}

std::vector<std::string> Input::first_lines() {
  constexpr std::size_t fewest = 8, most = 400;
  // Even a very wide table has to show a few whole lines.
  for (std::size_t bytes = limits::head_bytes;; bytes *= 4) {
    const bool more = fill(bytes);
    const std::string_view whole =
        pending().substr(0, ended_ ? buffer_.npos : pending().find_last_of("\r\n") + 1);
    std::vector<std::string> lines;
    std::string storage;
    for (const std::string_view raw : pieces_of(whole, "\r\n")) {
      const std::string_view line = without_terminal_codes(raw, storage);
      if (!trimmed(line).empty() && lines.size() < most) lines.emplace_back(line);
    }
    if (!more || lines.size() >= fewest || bytes > limits::line_bytes) return lines;
  }
}

bool Input::read_more() {
  if (ended_) return false;
  const std::string chunk = read_chunk();
  undecoded_ += chunk;
  if (!encoding_ && (undecoded_.size() >= 4 || ended_)) encoding_ = take_encoding(undecoded_);
  if (!encoding_) return !chunk.empty();
  const std::size_t whole =
      encoding_ == Encoding::utf8 ? undecoded_.size() : size_of_whole_utf16(undecoded_, *encoding_);
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_ += to_utf8(std::string_view(undecoded_).substr(0, whole), *encoding_);
  undecoded_.erase(0, whole);
  return !chunk.empty() || whole > 0;
}

std::string Input::read_chunk() {
  constexpr unsigned size = 1 << 15;
  const bool growing = follow_ != Follow::no && regular_;
  const bool live_pipe = follow_ != Follow::no && !regular_;
  // The size alone would miss a file that was cut and has already grown past its old end.
  if (growing && last_bytes_read() != last_read_) throw Rewritten();
  pollfd request{.fd = file_, .events = POLLIN};
  const bool ready = !live_pipe || ::poll(&request, 1, 0) > 0;
  std::string chunk(size, '\0');
  gzclearerr(stream_.get());
  // zlib passes other bytes through, but waits until it has a whole chunk.
  const ssize_t count = !live_pipe ? gzread(stream_.get(), chunk.data(), size)
                        : ready    ? ::read(file_, chunk.data(), size)
                                   : 0;
  int status = Z_OK;
  gzerror(stream_.get(), &status);
  if (status == Z_DATA_ERROR) fail("its gzip data is damaged");
  if (count < 0) fail("cannot read it: {}", std::generic_category().message(errno));
  if (growing) last_read_ = last_bytes_read();
  chunk.resize(count);
  if (count > 0) return chunk;
  if (growing && replaced()) throw Rewritten();
  const bool at_the_end = ready && !growing;
  ended_ = at_the_end || follow_ == Follow::stopping;
  interrupted_ = ended_ && (!at_the_end || status == Z_BUF_ERROR);
  return chunk;
}

std::string Input::last_bytes_read() const {
  const off_t end = ::lseek(file_, 0, SEEK_CUR);
  const off_t size = std::clamp<off_t>(end, 0, 256);
  std::string bytes(size, '\0');
  bytes.resize(std::max<ssize_t>(::pread(file_, bytes.data(), size, end - size), 0));
  return bytes;
}

bool Input::replaced() const {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file_, &opened) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         (opened.st_ino != named.st_ino || opened.st_dev != named.st_dev);
}

Lines::Lines(std::unique_ptr<Input> input, Notes& notes) : input_(std::move(input)), notes_(notes) {
  line_feeds_ = input_->pending().find('\n') != std::string_view::npos;
}

bool Lines::next(std::string_view& line) {
  const auto within_line = [](char c) { return c != '\n' && c != '\r'; };
  for (;;) {
    std::string_view text = input_->pending();
    const std::size_t end = searched_ = skip_while(text, searched_, within_line);
    const bool starts_line = last_end_ == '\n' || !line_feeds_;
    if (end > limits::line_bytes) {
      fail("line {} is longer than the limit of {} MiB", number_ + (starts_line ? 1 : 0),
           limits::line_bytes / limits::mebibyte);
    }
    open_ended_ = end == text.size();
    if (open_ended_) {
      if (input_->read_more()) continue;
      text = input_->pending();
      if (!input_->ended()) return false;
      if (input_->cut_off()) notes_.warn_cut_off();
      if (text.empty() || input_->interrupted()) return false;
    }
    if (starts_line) ++number_;
    last_end_ = char_at(text, end);
    input_->consume(open_ended_ ? end : end + 1);
    searched_ = 0;
    line = without_terminal_codes(text.substr(0, end), cleaned_);
    if (!trimmed(line).empty()) return true;
  }
}

}  // namespace spikeguard::logs
