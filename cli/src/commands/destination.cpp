#include "commands/destination.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <system_error>

#include <fmt/format.h>

#include "spikeguard/errors.hpp"
#include "storage/files.hpp"

namespace spikeguard::cli {
namespace {

// Such as /dev/null or a pipe, which must be written to and never replaced.
bool is_stream(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_other(path, ignored);
}

}  // namespace

void check_destination(const std::filesystem::path& out, const std::vector<std::string>& inputs) {
  const auto refuse = [&](std::string_view reason) {
    throw InputError(fmt::format("cannot write --out {}: {}", out.string(), reason));
  };
  std::error_code ignored;
  if (out.empty()) refuse("the name is empty");
  if (is_stream(out)) return;
  if (std::filesystem::is_directory(out, ignored)) refuse("it is a folder; give a file name");
  for (const std::string& input : inputs) {
    if (std::filesystem::equivalent(out, input, ignored)) refuse("it is one of the inputs");
  }
  const std::filesystem::path folder = out.has_parent_path() ? out.parent_path() : ".";
  if (access((folder / "").c_str(), W_OK) != 0) {
    refuse(fmt::format("{}: {}", folder.string(), std::strerror(errno)));
  }
}

void write_result(const std::filesystem::path& out, std::string_view content) {
  if (is_stream(out)) {
    if (std::ofstream(out) << content << std::flush) return;
    throw Error(fmt::format("cannot write {}: {}", out.string(), std::strerror(errno)));
  }
  // A link keeps pointing at its file.
  real_files().replace(std::filesystem::weakly_canonical(out), content);
}

}  // namespace spikeguard::cli
