#include "logs/formats.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

// In the order of `Format`.
constexpr std::array<FormatName, 6> formats{{{"csv", "a table"},
                                             {"jsonl", "JSON Lines"},
                                             {"json", "JSON"},
                                             {"tensorboard", "TensorBoard events"},
                                             {"console", "console output"},
                                             {"pattern", "lines that match the pattern"}}};

constexpr std::size_t head_bytes = 1 << 16;
constexpr std::size_t head_lines = 400;
constexpr std::size_t fewest_head_lines = 8;

std::optional<Format> format_asked_for(const ReadOptions& options) {
  if (!options.pattern.empty()) {
    if (options.format.empty()) return Format::pattern;
    throw InputError("--pattern and --format cannot be used together");
  }
  if (options.format.empty()) return std::nullopt;
  const std::vector<std::string> names = format_names();
  const auto found = std::ranges::find(names, options.format);
  if (found != names.end()) return static_cast<Format>(found - names.begin());
  throw InputError(fmt::format("--format must be one of {}, not {}", fmt::join(names, ", "),
                               shown(options.format)));
}

void refuse_binary(std::string_view head) {
  static constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kinds{{
      {"PK\x03\x04", "a zip archive, a workbook or a checkpoint; save the log as CSV"},
      {"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV"},
      {"PAR1", "a Parquet file; save it as CSV"},
      {"\x93NUMPY", "a NumPy array; write it with numpy.savetxt"},
      {"SQLite format 3", "an SQLite database; export the run as CSV"},
      {":W&B", "Weights & Biases' own record; export the run as CSV, or read its output.log"},
      {"\xfd\x37zXZ", "compressed with xz; unpack it into standard input"},
      {"BZh9", "compressed with bzip2; unpack it into standard input"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it into standard input"},
      {"version https://git-lfs", "a Git LFS pointer; fetch the log with `git lfs pull`"},
      {"<!DOCTYPE html", "a web page; download the raw log"},
  }};
  for (const auto& [magic, kind] : kinds) {
    if (head.starts_with(magic)) throw InputError(fmt::format("it is {}", kind));
  }
  // Zeros do not count: a crash leaves them in text.
  const auto odd = std::ranges::count_if(head, [](char c) { return c > 0 && c < '\a'; });
  if (static_cast<std::size_t>(odd) > std::max<std::size_t>(head.size() / 100, 2)) {
    throw InputError("it is neither text nor a TensorBoard event file");
  }
}

// Enough for a few whole lines, even of a very wide table.
std::vector<std::string> read_head(Input& input) {
  for (std::size_t bytes = head_bytes;; bytes *= 4) {
    const bool more = input.fill(bytes);
    auto lines = first_lines(input.pending(), input.ended(), head_lines);
    if (!more || lines.size() >= fewest_head_lines || bytes > limits::line_bytes) return lines;
  }
}

struct Guess {
  Format format;
  bool sure = true;  ///< more lines would not change it
  std::optional<TableLayout> table;
};

Guess guess_format(std::string_view head, const std::vector<std::string>& lines) {
  if (starts_event_file(head)) return {Format::tensorboard};
  refuse_binary(head);
  if (looks_like_json_lines(lines)) return {Format::jsonl};
  if (looks_like_json_document(head)) {
    return {Format::json, lines.size() > 2 || head.find('[') != head.npos};
  }
  std::optional<TableLayout> table = find_table(lines);
  const int known = table ? table->known_columns : 0;
  const std::size_t losses = known > 1 ? 0 : count_console_losses(lines);
  if (!table || losses > 1) return {Format::console, losses > 1};
  return {Format::csv, lines.size() > table->lines_above + (known > 0 ? 0 : 2), std::move(table)};
}

OpenLog open_file(const std::filesystem::path& path, std::optional<Format> asked,
                  const ReadOptions& options, Context& context, const std::function<void()>& wait) {
  auto input = std::make_unique<Input>(path, context.follow);
  Guess guess{};
  for (;; wait()) {
    const std::vector<std::string> lines = read_head(*input);
    const std::string_view head = input->pending();
    if (input->ended() && trimmed(head).empty()) throw InputError("it is empty");
    if (!asked) {
      guess = guess_format(head, lines);
    } else {
      guess = {*asked, true, asked == Format::csv ? find_table(lines) : std::nullopt};
      if (asked == Format::csv) guess.sure = guess.table.has_value();
    }
    if (guess.sure || input->ended() || head.size() >= head_bytes) break;
  }
  switch (guess.format) {
    case Format::csv:
      if (!guess.table) throw InputError("its first lines hold no table with numbers");
      return {guess.format, read_table(std::move(input), *std::move(guess.table), context)};
    case Format::jsonl:
      return {guess.format, read_json_lines(std::move(input), context)};
    case Format::json:
      return {guess.format, read_json_document(std::move(input), context)};
    case Format::tensorboard:
      return {guess.format, read_event_file(std::move(input), context)};
    case Format::pattern:
      return {guess.format, read_pattern(std::move(input), options.pattern, context)};
    default:
      return {guess.format, read_console(std::move(input), context)};
  }
}

}  // namespace

FormatName name_of(Format format) { return formats[static_cast<std::size_t>(format)]; }

std::vector<std::string> format_names() {
  std::vector<std::string> names;
  names.reserve(formats.size());
  for (const FormatName& format : formats) names.emplace_back(format.flag);
  names.pop_back();  // --pattern chooses that one
  return names;
}

OpenLog open_log(const std::filesystem::path& path, const ReadOptions& options, Context& context,
                 const std::function<void()>& wait) {
  const std::optional<Format> asked = format_asked_for(options);
  std::error_code error;
  if (path == "-" || !std::filesystem::is_directory(path, error)) {
    return open_file(path, asked, options, context, wait);
  }
  for (;; wait()) {
    for (const char* name : {"metrics.csv", "trainer_state.json", "progress.csv"}) {
      if (asked != Format::tensorboard && std::filesystem::exists(path / name, error)) {
        return open_file(path / name, asked, options, context, wait);
      }
    }
    if (!find_event_files(path).empty()) {
      return {Format::tensorboard, read_event_folder(path, context)};
    }
    if (context.follow != Follow::yes) {
      throw InputError(
          "this folder holds no metrics.csv, trainer_state.json, progress.csv or TensorBoard "
          "events; name the log itself");
    }
  }
}

}  // namespace spikeguard::logs
