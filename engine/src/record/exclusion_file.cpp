#include "record/exclusion_file.hpp"

#include <algorithm>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

// A file keeps the first version until it needs the second, so that older readers can load it.
constexpr int first_exclusions_version = 1;
constexpr int version_with_includes = 2;
constexpr std::string_view header_opening = R"({"type":"header",)";
// No header is longer. More NULs than this once held lines, so they are damage.
constexpr std::size_t longest_torn_header = 512;

// The size without trailing NULs, and without half a UTF-16 unit.
std::size_t size_without_padding(std::string_view bytes, Encoding encoding) {
  const std::string nul = from_utf8(std::string(1, '\0'), encoding);
  bytes.remove_suffix(bytes.size() % nul.size());
  while (bytes.ends_with(nul)) bytes.remove_suffix(nul.size());
  return bytes.size();
}

std::size_t start_of_last_line(std::string_view bytes, Encoding encoding) {
  const std::string newline = from_utf8("\n", encoding);
  while (!bytes.empty() && !bytes.ends_with(newline)) bytes.remove_suffix(newline.size());
  return bytes.size();
}

// Somebody else's one-line file must not pass for a torn header, or it would be overwritten.
bool is_torn_line(std::string_view text, bool after_header) {
  const bool ours =
      after_header || header_opening.starts_with(text.substr(0, header_opening.size()));
  return ours && text.starts_with('{') && is_unfinished_json(text);
}

// A later header may add fields that the first did not know.
void read_header_fields(const Fields& header, DataOrder& order) {
  for (const auto& [key, member] : data_order_fields) {
    if (!header.has(key)) continue;
    if (order.*member && order.*member != header.integer(key)) {
      header.refuse(key, fmt::format("{}, as in the header above", *(order.*member)));
    }
    order.*member = header.integer(key);
  }
}

void read_exclusion_line(std::string_view text, ExclusionRecord& record, TextLayout& layout) {
  const Json json = parse_json(text, "it");
  if (json.is_object() && json.contains("type") && json["type"] == "header") {
    const Fields header(json);
    layout.version = std::max(layout.version, header.version(version_with_includes));
    read_header_fields(header, record.order);
    layout.has_header = true;
  } else if (layout.has_header) {
    record.exclusions.add(line_from_json(json));
  } else {
    throw InputError(
        fmt::format("an excluded-batches file begins with the line {}\"version\":{}}}, not with {}",
                    header_opening, first_exclusions_version, excerpt(text)));
  }
}

// Throws InputError that names the file and line.
std::pair<ExclusionRecord, TextLayout> parse_exclusions(std::string_view bytes,
                                                        const std::filesystem::path& file) {
  ExclusionRecord record;
  TextLayout layout{.encoding = byte_order_mark(bytes).encoding};
  layout.size = size_without_padding(bytes, layout.encoding);
  const std::string text = to_plain_utf8(bytes.substr(0, layout.size));
  layout.crlf = text.find("\r\n") != std::string::npos;

  std::size_t number = 1;
  const auto at_line = [&](std::string_view message) {
    return fmt::format("{}, line {}: {}", printable(file.native()), number, message);
  };
  std::string_view torn;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    const bool ended = line.size() < rest.size();
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    if (!ended && is_torn_line(line, layout.has_header)) {
      torn = line;
      layout.size = start_of_last_line(bytes.substr(0, layout.size), layout.encoding);
      break;
    }
    try {
      if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
        read_exclusion_line(line, record, layout);
      }
    } catch (const InputError& error) {
      throw InputError(at_line(error.what()));
    }
    layout.line_open = !ended;
    if (ended) ++number;
  }

  const std::size_t lost = bytes.size() - layout.size;
  if (!layout.has_header && lost > longest_torn_header) {
    throw InputError(at_line(fmt::format("it is damaged: {} bytes hold no header", lost)));
  }
  if (lost > 0) {
    record.warnings.push_back(at_line(
        fmt::format("left out a torn last line, as an interrupted write leaves it: {}",
                    torn.empty() ? fmt::format("{} bytes of padding", lost) : excerpt(torn, 120))));
  } else if (!layout.has_header && !bytes.empty()) {
    record.warnings.push_back(fmt::format("{} has only blank lines", printable(file.native())));
  }
  // A byte order mark goes with a torn first line.
  if (layout.size == 0) layout = {};
  return {std::move(record), layout};
}

bool is_include_line(const ExclusionLine& line) {
  return std::holds_alternative<IncludeLine>(line);
}

// The bytes that add a header (unless null) and these lines to a file. Throws InputError for a
// line that would not load again.
std::string format_exclusions(const DataOrder* header, std::span<const ExclusionLine> lines,
                              const TextLayout& layout) {
  const std::string_view newline = layout.crlf ? "\r\n" : "\n";
  std::string text(layout.line_open ? newline : "");
  const auto add = [&](const Json& json) {
    // As ASCII, a line suits whichever encoding an editor chose, and is safe on a terminal.
    text += json.dump(-1, ' ', true, Json::error_handler_t::replace);
    text += newline;
  };
  if (header != nullptr) {
    Json json = {{"type", "header"}, {"version", layout.version}};
    for (const auto& [key, member] : data_order_fields) {
      if (header->*member) json[key] = *(header->*member);
    }
    add(json);
  }
  bool may_include = layout.version >= version_with_includes;
  for (const ExclusionLine& line : lines) {
    if (is_include_line(line) && !std::exchange(may_include, true)) {
      add({{"type", "header"}, {"version", version_with_includes}});
    }
    const Json json = line_to_json(line);
    line_from_json(json);
    add(json);
  }
  return from_utf8(text, layout.encoding);
}

}  // namespace

std::filesystem::path exclusion_path(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? path / exclusion_file_name : path;
}

ExclusionRecord read_exclusions(const std::filesystem::path& file) {
  try {
    const std::string bytes = real_files().read(file);
    ExclusionRecord record = parse_exclusions(bytes, file).first;
    if (bytes.empty()) record.warnings.push_back(printable(file.native()) + " is empty");
    return record;
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

void require_same_order(const std::filesystem::path& file, const DataOrder& of_file,
                        const DataOrder& of_run) {
  for (const auto& [key, member] : data_order_fields) {
    if (!(of_file.*member) || !(of_run.*member) || of_file.*member == of_run.*member) continue;
    throw InputError(fmt::format(
        "{} was written for {} {}, but this run has {}, so its batch indices would mean other "
        "data; use the same {} or another output folder",
        printable(file.native()), key, *(of_file.*member), *(of_run.*member), key));
  }
}

ExclusionFile::ExclusionFile(const std::filesystem::path& file, const DataOrder& order,
                             Files& files)
    : path_(file), order_(order), files_(&files) {
  try {
    record_ = attach();
  } catch (const Error& error) {
    throw InputError(error.what());
  }
  // The program may change its working folder before the file has to be opened again.
  std::error_code error;
  if (auto absolute = std::filesystem::absolute(file, error); !error) path_ = std::move(absolute);
}

ExclusionRecord ExclusionFile::attach() {
  file_.reset();
  files_->create_folders(path_.parent_path());
  std::unique_ptr<AppendFile> file = files_->open(path_);
  const Lock lock = file->try_lock();
  if (lock == Lock::held_by_another) {
    throw InputError(fmt::format("{} is locked by a run that is still going; stop that run first",
                                 printable(path_.native())));
  }
  const std::string bytes = files_->read(path_);
  auto [record, layout] = parse_exclusions(bytes, path_);
  require_same_order(path_, record.order, order_);
  if (lock == Lock::unsupported) {
    record.warnings.push_back(
        fmt::format("{} is on a file system without locks, so nothing keeps a second writer out",
                    printable(path_.native())));
  }

  if (layout.size < bytes.size()) file->truncate(layout.size);
  if (!layout.has_header) {
    const std::string header = format_exclusions(&order_, {}, layout);
    file->append(header);
    layout.size += header.size();
    layout.line_open = false;
    record.order = order_;
  }
  // A killed writer's last line may still be in the cache only, and this run will act on it.
  file->sync();
  files_->sync_name(path_);

  const DataOrder& stored = record.order;
  knows_more_ = std::ranges::any_of(data_order_fields, [&](const auto& field) {
    return (order_.*field.second).has_value() && !(stored.*field.second).has_value();
  });
  layout_ = layout;
  file_ = std::move(file);
  return std::move(record);
}

void ExclusionFile::append(std::span<const ExclusionLine> lines) {
  if (lines.empty()) return;
  // An editor ignores the lock. Lines must go to the file that the next run will read.
  if (!file_ || file_->was_replaced() || file_->size() != layout_.size) attach();
  write(format_exclusions(knows_more_ ? &order_ : nullptr, lines, layout_));
  if (std::ranges::any_of(lines, is_include_line)) layout_.version = version_with_includes;
  knows_more_ = false;
}

void ExclusionFile::write(const std::string& bytes) {
  try {
    file_->append(bytes);
    file_->sync();
  } catch (const Error& cause) {
    try {
      file_->truncate(layout_.size);
      file_->sync();
    } catch (const Error&) {
      throw Error(cause);
    }
    throw;
  }
  layout_.size += bytes.size();
  layout_.line_open = false;
}

}  // namespace spikeguard
