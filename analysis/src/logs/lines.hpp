#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "logs/input.hpp"

namespace spikeguard::logs {

class Notes;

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

/// The first lines that `Lines` would give for a text, less the blank ones, which it also skips.
std::vector<std::string> first_lines(std::string_view text, bool whole, std::size_t count);

}  // namespace spikeguard::logs
