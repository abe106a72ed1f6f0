#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace spikeguard::cli {

/// To standard output, as it is.
void print(std::string_view text);
/// Throws Error if standard output did not take all that was printed.
void flush_output();
/// One line on standard error.
void note(std::string_view line);

/// Four significant digits.
std::string short_number(double value);
/// The same, or "-" where a detector had no expectation or limit yet.
std::string number_or_dash(double value);
/// "12,345".
std::string with_commas(std::uint64_t count);
/// "1 step", "12,345 steps".
std::string counted(std::uint64_t count, std::string_view one, std::string_view many = {});
/// Breaks at spaces into lines of about 100 columns, all but the first after `indent` spaces.
std::string wrapped(std::string_view text, std::size_t indent = 0);
/// A word that a shell takes as it is.
std::string shell_word(std::string_view text);

/// Progress on standard error: one line that rewrites itself on a terminal, else a line a second.
class Progress {
 public:
  explicit Progress(std::string what);
  void operator()(std::size_t done, std::size_t total);

 private:
  using Clock = std::chrono::steady_clock;
  std::string what_;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace spikeguard::cli
