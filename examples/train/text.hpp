#pragma once

#include <cstdint>
#include <istream>
#include <memory>
#include <span>
#include <string>

namespace example {

/// The bytes of a file, read piece by piece, so that its size does not matter.
class Text {
 public:
  /// An empty path is the project's licence. Throws InputError if it has fewer than `least` bytes.
  Text(const std::string& path, std::int64_t least);

  std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::span<char> bytes);

 private:
  std::string name_;
  std::unique_ptr<std::istream> stream_;
  std::int64_t size_ = 0;
};

}  // namespace example
