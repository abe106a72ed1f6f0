#include "logs/decoders.hpp"

#include <array>
#include <new>
#include <utility>

#define ZLIB_CONST
#include <zlib.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

class GzipDecoder final : public Decoder {
 public:
  GzipDecoder() {
    constexpr int gzip_wrapper = 16;
    if (inflateInit2(&stream_, MAX_WBITS + gzip_wrapper) != Z_OK) throw std::bad_alloc();
  }
  GzipDecoder(const GzipDecoder&) = delete;
  GzipDecoder& operator=(const GzipDecoder&) = delete;
  ~GzipDecoder() override { inflateEnd(&stream_); }

  bool unfinished() const override { return stream_.total_in > 0; }

 private:
  bool recognise(std::string& start) override { return start.starts_with("\x1f\x8b\x08"); }

  std::string convert(const std::string& chunk) override {
    stream_.next_in = reinterpret_cast<const Bytef*>(chunk.data());
    stream_.avail_in = static_cast<uInt>(chunk.size());
    std::string out;
    std::array<char, 1 << 15> block;
    do {
      stream_.next_out = reinterpret_cast<Bytef*>(block.data());
      stream_.avail_out = block.size();
      const int status = inflate(&stream_, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
        throw InputError("its gzip data is damaged");
      }
      out.append(block.data(), block.size() - stream_.avail_out);
      // Appending to a gzip file adds a second member.
      if (status == Z_STREAM_END) inflateReset(&stream_);
    } while (stream_.avail_in > 0 || stream_.avail_out == 0);
    return out;
  }

  z_stream stream_{};
};

class UnicodeDecoder final : public Decoder {
  static constexpr std::string_view little_endian = "\xff\xfe";
  static constexpr std::string_view big_endian = "\xfe\xff";

  bool recognise(std::string& start) override {
    if (start.starts_with("\xef\xbb\xbf")) {
      start.erase(0, 3);
    } else if (start.starts_with(little_endian) || start.starts_with(big_endian)) {
      mark_ = start.substr(0, 2);
      start.erase(0, 2);
    } else if (start.size() >= 4) {
      // Without a mark, UTF-16 shows by the zero in every other byte.
      if (start[0] != 0 && start[1] == 0 && start[2] != 0 && start[3] == 0) mark_ = little_endian;
      if (start[0] == 0 && start[1] != 0 && start[2] == 0 && start[3] != 0) mark_ = big_endian;
    }
    return !mark_.empty();
  }

  std::string convert(const std::string& chunk) override {
    held_ += chunk;
    std::size_t whole = held_.size() / 2 * 2;
    const std::size_t high_byte = mark_ == little_endian ? 1 : 2;
    if (whole > 0 && (held_[whole - high_byte] & 0xfc) == 0xd8) whole -= 2;  // half of a pair
    std::string out = to_plain_utf8(mark_ + held_.substr(0, whole));
    held_.erase(0, whole);
    return out;
  }

  std::string mark_;
  std::string held_;
};

}  // namespace

void Decoder::decode(std::string& chunk, bool last) {
  if (state_ == State::undecided) {
    start_ += std::exchange(chunk, {});
    if (start_.size() < 4 && !last) return;
    chunk = std::exchange(start_, {});
    state_ = recognise(chunk) ? State::converting : State::passing;
  }
  if (state_ == State::converting) chunk = convert(chunk);
}

std::unique_ptr<Decoder> gzip_decoder() { return std::make_unique<GzipDecoder>(); }
std::unique_ptr<Decoder> unicode_decoder() { return std::make_unique<UnicodeDecoder>(); }

}  // namespace spikeguard::logs
