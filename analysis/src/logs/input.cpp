#include "logs/input.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "logs/decoders.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

constexpr std::size_t chunk_bytes = 1 << 15;
constexpr std::size_t remembered_bytes = 256;

[[noreturn]] void fail_with_errno(const char* what) {
  throw InputError(what + std::generic_category().message(errno));
}

}  // namespace

Input::Input(std::filesystem::path path, const Follow& follow)
    : path_(std::move(path)), follow_(follow), gzip_(gzip_decoder()), unicode_(unicode_decoder()) {
  file_ = path_ == "-" ? ::dup(STDIN_FILENO) : ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (file_ < 0) fail_with_errno("cannot open it: ");
  struct stat status{};
  regular_ = path_ != "-" && ::fstat(file_, &status) == 0 && S_ISREG(status.st_mode);
}

Input::~Input() { ::close(file_); }

bool Input::interrupted() const { return ended_ && (given_up_ || gzip_->unfinished()); }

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
  gzip_->decode(chunk, ended_);
  unicode_->decode(chunk, ended_);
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

}  // namespace spikeguard::logs
