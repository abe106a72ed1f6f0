#pragma once

#include <memory>
#include <string>

namespace spikeguard::logs {

/// Turns a stream into plain bytes, chunk by chunk. It knows its encoding by the first bytes, and
/// passes any other stream on as it is.
class Decoder {
 public:
  virtual ~Decoder() = default;
  void decode(std::string& chunk, bool last);
  /// The stream stopped in the middle.
  virtual bool unfinished() const { return false; }

 private:
  /// Sees the first four bytes or more, unless the stream is shorter, and may remove a mark.
  virtual bool recognise(std::string& start) = 0;
  virtual std::string convert(const std::string& chunk) = 0;

  enum class State { undecided, converting, passing } state_ = State::undecided;
  std::string start_;
};

std::unique_ptr<Decoder> gzip_decoder();
/// Removes a byte order mark, and turns UTF-16 into UTF-8.
std::unique_ptr<Decoder> unicode_decoder();

}  // namespace spikeguard::logs
