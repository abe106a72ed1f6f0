#include "analysis/output.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::analysis {
namespace {

// Such as /dev/null or a pipe, which must be written to and never replaced.
bool is_stream(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_other(path, ignored);
}

// std::ofstream would add half a megabyte of libstdc++ to the Python extension.
void write_to_stream(const std::filesystem::path& path, std::string_view content) {
  if (std::FILE* stream = std::fopen(path.c_str(), "w")) {
    const bool whole = std::fwrite(content.data(), 1, content.size(), stream) == content.size();
    if (std::fclose(stream) == 0 && whole) return;
  }
  throw Error(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno)));
}

}  // namespace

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

std::string name_range(BatchRange range) {
  if (range.first == range.last) return fmt::format("{}", range.first);
  return fmt::format("{}-{}", range.first, range.last);
}

std::string name_ranges(const std::vector<BatchRange>& ranges, std::string_view between) {
  std::string text;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    if (i == most_named_ranges) return text + " and more";
    if (i > 0) text += between;
    text += name_range(ranges[i]);
  }
  return text;
}

std::string rank_list(const Event& event) {
  if (event.ranks.empty()) return "";
  const std::string named = name_ranks(event.ranks);
  return named.substr(named.find(' ') + 1);
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_-./+,:@").find(c) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  // Inside $'...', a shell turns each \xNN of `printable` back into its byte.
  const bool needs_escapes = printable(text) != text;
  std::string word;
  for (const char c : text) {
    if (needs_escapes && (c == '\'' || c == '\\')) word += '\\';
    word += c == '\'' && !needs_escapes ? "'\\''" : std::string(1, c);
  }
  return (needs_escapes ? "$'" : "'") + printable(word) + "'";
}

std::string shell_path(const std::filesystem::path& path) {
  return shell_word((path.native().starts_with('-') ? "./" : "") + path.native());
}

OutputFile::OutputFile(std::string_view option, std::filesystem::path file,
                       const std::vector<std::string>& inputs)
    : file_(std::move(file)) {
  const auto refuse = [&](std::string_view reason) {
    throw InputError(fmt::format("cannot write {} {}: {}", option, file_.string(), reason));
  };
  std::error_code ignored;
  if (file_.empty()) refuse("the name is empty");
  if (is_stream(file_)) return;
  if (std::filesystem::is_directory(file_, ignored)) refuse("it is a folder; give a file name");
  for (const std::string& input : inputs) {
    if (std::filesystem::equivalent(file_, input, ignored)) refuse("it is one of the inputs");
  }
  const std::filesystem::path folder = file_.has_parent_path() ? file_.parent_path() : ".";
  if (access((folder / "").c_str(), W_OK) != 0) {
    refuse(fmt::format("{}: {}", folder.string(), std::strerror(errno)));
  }
}

void OutputFile::write(std::string_view content) const {
  if (is_stream(file_)) {
    write_to_stream(file_, content);
  } else {
    // A link keeps pointing at its file.
    replace_file(std::filesystem::weakly_canonical(file_), content);
  }
}

}  // namespace spikeguard::analysis
