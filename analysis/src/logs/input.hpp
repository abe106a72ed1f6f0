#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace spikeguard::logs {

enum class Follow {
  no,        ///< the end of the file is the end of the log
  yes,       ///< more may come
  stopping,  ///< read what is there now, then end
};

/// A followed file was cut short, overwritten or replaced, and must be read again.
struct Rewritten : std::exception {};

class Decoder;

/// The bytes of a file or of standard input (`-`), unzipped, and as UTF-8 if they were UTF-16.
class Input {
 public:
  Input(std::filesystem::path path, const Follow& follow);
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input();

  /// What has been read and not yet consumed. Valid until the next `read_more`.
  std::string_view pending() const { return std::string_view(buffer_).substr(consumed_); }
  void consume(std::size_t bytes) { consumed_ += bytes; }
  /// False if nothing more can be read now. Only a pipe that is not followed makes it wait.
  bool read_more();
  /// Reads until `bytes` are pending, and says whether they are.
  bool fill(std::size_t bytes);

  /// Nothing will ever be added to `pending`.
  bool ended() const { return ended_; }
  /// It ended in a place where its writer had not finished.
  bool interrupted() const;

 private:
  std::size_t read_file(std::string& chunk);
  bool overwritten() const;
  bool replaced() const;

  std::filesystem::path path_;
  const Follow& follow_;
  int file_ = 0;
  bool regular_ = false;
  bool ended_ = false;
  bool given_up_ = false;
  std::int64_t offset_ = 0;
  std::string last_read_;
  std::unique_ptr<Decoder> gzip_;
  std::unique_ptr<Decoder> unicode_;
  std::string buffer_;
  std::size_t consumed_ = 0;
};

}  // namespace spikeguard::logs
