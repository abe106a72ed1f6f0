#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>

#include "analysis/log_reader.hpp"
#include "logs/record.hpp"

namespace spikeguard::logs {

enum class Format { csv, jsonl, json, tensorboard, console, pattern };

struct FormatName {
  std::string_view flag;
  std::string_view in_words;
};

/// In the order of `Format`.
inline constexpr std::array<FormatName, 6> formats{{{"csv", "a table"},
                                                    {"jsonl", "JSON Lines"},
                                                    {"json", "JSON"},
                                                    {"tensorboard", "TensorBoard events"},
                                                    {"console", "console output"},
                                                    {"pattern", "lines that match the pattern"}}};

struct OpenLog {
  Format format = Format::csv;
  std::unique_ptr<Source> source;
};

/// Tells the format from the first bytes. While a followed log is too short to tell, it calls
/// `wait`, which must in the end make the context stop following.
OpenLog open_log(const std::filesystem::path& path, const ReadOptions& options, Context& context,
                 const std::function<void()>& wait);

}  // namespace spikeguard::logs
