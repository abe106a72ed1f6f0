#include "logs/input.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <new>
#include <optional>
#include <system_error>

#define ZLIB_CONST
#include <fmt/format.h>
#include <zlib.h>

#include "logs/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

constexpr std::size_t chunk_bytes = 1 << 15;
constexpr std::size_t remembered_bytes = 256;

[[noreturn]] void fail_with_errno(const char* what) {
  throw InputError(what + std::generic_category().message(errno));
}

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

constexpr char escape = '\x1b';

std::size_t find_line_end(std::string_view text, std::size_t from) {
  return skip_while(text, from, [](char c) { return c != '\n' && c != '\r'; });
}

std::size_t skip_terminal_code(std::string_view line, std::size_t at) {
  const char kind = char_at(line, at + 1);
  if (kind == '[') return skip_while(line, at + 2, [](char c) { return c >= ' ' && c < '@'; }) + 1;
  if (kind != ']') return at + (kind == '(' ? 3 : 2);
  return skip_while(line, at + 2, [](char c) { return c != '\a' && c != escape; });
}

std::string_view without_terminal_codes(std::string_view line, std::string& storage) {
  const auto ordinary = [](char c) {
    return (static_cast<unsigned char>(c) >= ' ' || c == '\t') && c != '\xc2' && c != '\xef';
  };
  if (std::ranges::all_of(line, ordinary)) return line;
  storage.clear();
  for (std::size_t at = 0; at < line.size();) {
    const std::string_view rest = line.substr(at);
    if (rest[0] == escape) {
      at = skip_terminal_code(line, at);
    } else if (rest.starts_with("\xef\xbb\xbf")) {  // the mark of a file that was appended
      at += 3;
    } else if (rest.starts_with("\xc2\xa0")) {  // a no-break space
      storage += ' ';
      at += 2;
    } else {
      if (static_cast<unsigned char>(rest[0]) >= ' ' || rest[0] == '\t') storage += rest[0];
      ++at;
    }
  }
  return storage;
}

}  // namespace

// Unzips a stream and turns it into UTF-8, chunk by chunk. Its first bytes say what it needs.
class Input::Decoder {
 public:
  Decoder() {
    constexpr int gzip_wrapper = 16;
    if (inflateInit2(&gzip_, MAX_WBITS + gzip_wrapper) != Z_OK) throw std::bad_alloc();
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { inflateEnd(&gzip_); }

  bool inside_gzip_member() const { return gzip_.total_in > 0; }

  std::string decode(std::string chunk, bool last) {
    constexpr std::size_t telling_bytes = 4;
    if (!zipped_.has_value()) {
      held_ += chunk;
      if (held_.size() < telling_bytes && !last) return {};
      zipped_ = held_.starts_with("\x1f\x8b\x08");
      chunk = std::exchange(held_, {});
    }
    if (*zipped_) chunk = unzip(chunk);
    if (encoding_ == Encoding::utf8) return chunk;
    held_ += chunk;
    if (!encoding_) {
      if (held_.size() < telling_bytes && !last) return {};
      encoding_ = take_encoding(held_);
      if (encoding_ == Encoding::utf8) return std::exchange(held_, {});
    }
    const std::size_t whole = size_of_whole_utf16(held_, *encoding_);
    chunk = to_utf8(std::string_view(held_).substr(0, whole), *encoding_);
    held_.erase(0, whole);
    return chunk;
  }

 private:
  std::string unzip(const std::string& chunk) {
    gzip_.next_in = reinterpret_cast<const Bytef*>(chunk.data());
    gzip_.avail_in = static_cast<uInt>(chunk.size());
    std::string out;
    std::array<char, chunk_bytes> block;
    do {
      gzip_.next_out = reinterpret_cast<Bytef*>(block.data());
      gzip_.avail_out = block.size();
      const int status = inflate(&gzip_, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
        throw InputError("its gzip data is damaged");
      }
      out.append(block.data(), block.size() - gzip_.avail_out);
      // Appending to a gzip file adds a second member.
      if (status == Z_STREAM_END) inflateReset(&gzip_);
    } while (gzip_.avail_in > 0 || gzip_.avail_out == 0);
    return out;
  }

  z_stream gzip_{};
  std::optional<bool> zipped_;
  std::optional<Encoding> encoding_;
  std::string held_;
};

Input::Input(std::filesystem::path path, const Follow& follow)
    : path_(std::move(path)), follow_(follow), decoder_(std::make_unique<Decoder>()) {
  file_ = path_ == "-" ? ::dup(STDIN_FILENO) : ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (file_ < 0) fail_with_errno("cannot open it: ");
  struct stat status{};
  regular_ = path_ != "-" && ::fstat(file_, &status) == 0 && S_ISREG(status.st_mode);
}

Input::~Input() { ::close(file_); }

bool Input::interrupted() const { return ended_ && (given_up_ || decoder_->inside_gzip_member()); }

bool Input::fill(std::size_t bytes) {
  while (pending().size() < bytes) {
    if (!read_more()) return false;
  }
  return true;
}

bool Input::read_more() {
  if (ended_) return false;
  std::string chunk(chunk_bytes, '\0');
  chunk.resize(read_file(chunk));
  const bool progress = !chunk.empty();
  chunk = decoder_->decode(std::move(chunk), ended_);
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_ += chunk;
  return progress || !chunk.empty();
}

std::size_t Input::read_file(std::string& chunk) {
  const bool followed = follow_ != Follow::no;
  if (followed && regular_ && overwritten()) throw Rewritten();
  pollfd request{.fd = file_, .events = POLLIN};
  const bool ready = !followed || regular_ || ::poll(&request, 1, 0) > 0;
  ssize_t count = 0;
  while (ready && (count = ::read(file_, chunk.data(), chunk.size())) < 0) {
    if (errno != EINTR) fail_with_errno("cannot read it: ");
  }
  const auto bytes = static_cast<std::size_t>(count);
  if (bytes > 0) {
    offset_ += count;
    const std::size_t kept = std::min(bytes, remembered_bytes);
    last_read_.erase(0, last_read_.size() - std::min(last_read_.size(), remembered_bytes - kept));
    last_read_.append(chunk, bytes - kept, kept);
  } else if (!followed || (ready && !regular_)) {
    ended_ = true;
  } else if (regular_ && replaced()) {
    throw Rewritten();
  } else {
    ended_ = given_up_ = follow_ == Follow::stopping;
  }
  return bytes;
}

// The size alone would miss a file that was cut and has already grown past its old end.
bool Input::overwritten() const {
  std::string now(last_read_.size(), '\0');
  const auto size = static_cast<ssize_t>(now.size());
  return ::pread(file_, now.data(), now.size(), offset_ - size) != size || now != last_read_;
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
  for (;;) {
    std::string_view text = input_->pending();
    const std::size_t end = searched_ = find_line_end(text, searched_);
    const bool starts_line = last_end_ == '\n' || !line_feeds_;
    if (end > limits::line_bytes) {
      throw InputError(fmt::format("line {} is longer than the limit of {} MiB",
                                   number_ + (starts_line ? 1 : 0),
                                   limits::line_bytes / limits::mebibyte));
    }
    open_ended_ = end == text.size();
    if (open_ended_) {
      if (input_->read_more()) continue;
      text = input_->pending();
      if (!input_->ended()) return false;
      if (input_->interrupted()) notes_.warn_cut_off();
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

std::vector<std::string> first_lines(std::string_view text, bool whole, std::size_t count) {
  std::vector<std::string> lines;
  std::string storage;
  for (std::size_t at = 0; at < text.size() && lines.size() < count;) {
    const std::size_t end = find_line_end(text, at);
    if (end == text.size() && !whole) break;
    const std::string_view line = without_terminal_codes(text.substr(at, end - at), storage);
    if (!trimmed(line).empty()) lines.emplace_back(line);
    at = end + 1;
  }
  return lines;
}

}  // namespace spikeguard::logs
