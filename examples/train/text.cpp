#include "text.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>

#include <fmt/format.h>

#include "licence_text.hpp"
#include "spikeguard/errors.hpp"

namespace example {

Text::Text(const std::string& path, std::int64_t least)
    : name_(path.empty() ? "the built-in text" : "the data file " + path) {
  const auto refuse = [&](const std::string& why) {
    return spikeguard::InputError(fmt::format("{} {}", name_, why));
  };
  if (path.empty()) {
    stream_ = std::make_unique<std::istringstream>(licence_text);
  } else {
    std::error_code error;
    const auto status = std::filesystem::status(path, error);
    if (error) throw refuse("cannot be opened: " + error.message());
    if (!std::filesystem::is_regular_file(status)) throw refuse("is not a regular file");
    stream_ = std::make_unique<std::ifstream>(path, std::ios::binary);
    if (!*stream_) throw refuse("cannot be opened: " + std::generic_category().message(errno));
  }
  size_ = stream_->seekg(0, std::ios::end).tellg();
  if (size_ == 0) throw refuse("is empty");
  if (size_ < least) {
    throw refuse(fmt::format("has {} bytes, but this --context needs {}", size_, least));
  }
}

void Text::read(std::int64_t offset, std::span<char> bytes) {
  if (stream_->seekg(offset).read(bytes.data(), std::ssize(bytes))) return;
  throw spikeguard::Error(fmt::format("{} cannot be read at byte {}", name_, offset));
}

}  // namespace example
