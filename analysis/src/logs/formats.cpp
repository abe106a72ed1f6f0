#include "logs/formats.hpp"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

namespace spikeguard::logs {
namespace {

// In the order of `Format`.
constexpr std::array<FormatInfo, 6> formats{{
    {"csv", "a table", read_table},
    {"jsonl", "JSON Lines", read_json_lines},
    {"json", "JSON", read_json_document},
    {"tensorboard", "TensorBoard events", read_event_file},
    {"console", "console output", read_console},
    {"pattern", "lines that match the pattern", read_pattern},
}};

std::optional<Format> format_asked_for(const ReadOptions& options) {
  if (options.format.empty() && options.pattern.empty()) return std::nullopt;
  if (options.format.empty()) return Format::pattern;
  if (!options.pattern.empty()) fail("--pattern and --format cannot be used together");
  const std::vector<std::string> names = format_names();
  const auto found = std::ranges::find(names, options.format);
  if (found != names.end()) return static_cast<Format>(found - names.begin());
  fail("--format must be one of {}, not {}", fmt::join(names, ", "), shown(options.format));
}

void refuse_other_files(std::string_view head) {
  // Patterns for the start of a file.
  static constexpr std::array<std::pair<const char*, std::string_view>, 12> kinds{{
      {R"(PK\x03\x04)", "a zip archive, a workbook or a checkpoint; save the log as CSV"},
      {R"(\xd0\xcf\x11\xe0)", "an Excel workbook; save it as CSV"},
      {R"(\x1f\x8b)", "compressed, but its gzip data is damaged or comes through a followed pipe"},
      {"PAR1", "a Parquet file; save it as CSV"},
      {R"(\x93NUMPY)", "a NumPy array; write it with numpy.savetxt"},
      {"SQLite format 3", "an SQLite database; export the run as CSV"},
      {":W&B", "Weights & Biases' own record; export the run as CSV, or read its output.log"},
      {R"(\xfd7zXZ|BZh9|\(\xb5/\xfd)", "in xz, bzip2 or zstd form; unpack it into standard input"},
      {"version https://git-lfs", "a Git LFS pointer; fetch the log with `git lfs pull`"},
      {"<!DOCTYPE html", "a web page; download the raw log"},
      {R"(\W+type\W+header\W+version.*\Wtype\W+(skip|exclude|rollback|samples|return|finding)\W)",
       "spikeguard's record of excluded batches, not a training log; use `spikeguard inspect`"},
      {R"(\s*\{\s*"version".*"rule"\W+(adaptive|lightning)\W)",
       "spikeguard's options or saved state, not a training log"},
  }};
  for (const auto& [start, kind] : kinds) {
    if (Regex(fmt::format("(?s)^(?:{})", start)).is_in(head)) fail("it is {}", kind);
  }
  // Zeros do not count: a crash leaves them in text.
  const std::size_t odd = std::ranges::count_if(head, [](char c) { return c > 0 && c < '\a'; });
  if (odd > 2 && odd > head.size() / 100) fail("it is neither text nor a TensorBoard event file");
}

// The format, and whether more lines would leave it unchanged.
std::pair<Format, bool> guess_format(std::string_view head, const std::vector<std::string>& lines) {
  if (starts_event_file(head)) return {Format::tensorboard, true};
  refuse_other_files(head);
  if (looks_like_json_lines(lines)) return {Format::jsonl, true};
  if (looks_like_json_document(head)) {
    return {Format::json, lines.size() > 2 || head.find('[') != head.npos};
  }
  const std::optional<TableLayout> table = find_table(lines);
  const int known = table ? table->known_columns : 0;
  const std::size_t losses = known > 1 ? 0 : count_console_losses(lines);
  if (!table || losses > 1) return {Format::console, losses > 1};
  return {Format::csv, lines.size() > table->lines_above + (known > 0 ? 0 : 2)};
}

std::unique_ptr<Source> open_file(const std::filesystem::path& path, Context& context) {
  const std::optional<Format> asked = format_asked_for(context.options);
  auto input = std::make_unique<Input>(path, context.follow);
  for (;; context.wait()) {
    const std::vector<std::string> lines = input->first_lines();
    const std::string_view head = input->pending();
    if (input->ended() && trimmed(head).empty()) fail("it is empty");
    const auto [format, sure] = asked ? std::pair(*asked, asked != Format::csv || find_table(lines))
                                      : guess_format(head, lines);
    if (!sure && !input->ended() && head.size() < limits::head_bytes) continue;
    context.format = format;
    return info_of(format).read(std::move(input), context);
  }
}

}  // namespace

const FormatInfo& info_of(Format format) { return formats[static_cast<std::size_t>(format)]; }

std::vector<std::string> format_names() {
  std::vector<std::string> names(formats.size() - 1);  // --pattern chooses the last one
  std::transform(formats.begin(), formats.end() - 1, names.begin(), std::mem_fn(&FormatInfo::flag));
  return names;
}

std::unique_ptr<Source> open_log(const std::filesystem::path& path, Context& context) {
  std::error_code error;
  if (path == "-" || !std::filesystem::is_directory(path, error)) return open_file(path, context);
  const bool events = format_asked_for(context.options) == Format::tensorboard;
  for (;; context.wait()) {
    for (const char* name : {"metrics.csv", "trainer_state.json", "progress.csv"}) {
      if (!events && exists(path / name, error)) return open_file(path / name, context);
    }
    context.format = Format::tensorboard;
    if (!find_event_files(path).empty()) return read_event_folder(path, context);
    if (context.follow == Follow::yes) continue;
    fail(
        "this folder holds no metrics.csv, trainer_state.json, progress.csv or TensorBoard events; "
        "name the log itself");
  }
}

}  // namespace spikeguard::logs
