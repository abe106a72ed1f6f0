#include "terminal/output.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <iostream>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::cli {

void print(std::string_view text) { std::cout << text; }

void flush_output() {
  if (std::cout.flush()) return;
  std::cout.clear();
  throw Error(fmt::format("cannot write to standard output: {}", std::strerror(errno)));
}

void note(std::string_view line) { std::cerr << std::string(line) + '\n'; }

std::string short_number(double value) {
  return std::isnan(value) ? "nan" : fmt::format("{:.4g}", value);
}

std::string number_or_dash(double value) {
  return std::isfinite(value) ? short_number(value) : "-";
}

std::string with_commas(std::uint64_t count) {
  std::string digits = std::to_string(count);
  for (std::size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return digits;
}

std::string counted(std::uint64_t count, std::string_view one, std::string_view many) {
  if (count == 1) return fmt::format("1 {}", one);
  return fmt::format("{} {}", with_commas(count),
                     many.empty() ? std::string(one) + "s" : std::string(many));
}

std::string wrapped(std::string_view text, std::size_t indent) {
  constexpr std::size_t columns = 100;
  std::string out;
  while (text.size() + indent > columns) {
    const std::size_t space = text.rfind(' ', columns - indent);
    if (space == std::string_view::npos) break;
    out += fmt::format("{}\n{:{}}", text.substr(0, space), "", indent);
    text.remove_prefix(space + 1);
  }
  return out.append(text) + '\n';
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::strchr("_-./+,:@", c) != nullptr;
  };
  if (std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string word = "'";
  for (const char c : printable(text)) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

Progress::Progress(std::string what)
    : what_(std::move(what)), on_terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::operator()(std::size_t done, std::size_t total) {
  const Clock::time_point now = Clock::now();
  const bool finished = done == total;
  if (!finished && now - shown_ < std::chrono::milliseconds(on_terminal_ ? 100 : 1000)) return;
  shown_ = now;
  const double seconds = std::chrono::duration<double>(now - start_).count();
  std::cerr << fmt::format("{}{} of {} {} in {:.1f} s{}", on_terminal_ ? "\r" : "",
                           with_commas(done), with_commas(total), what_, seconds,
                           finished || !on_terminal_ ? "\n" : "");
}

}  // namespace spikeguard::cli
