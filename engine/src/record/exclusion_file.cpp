#include "record/exclusion_file.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <system_error>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "record/earlier_files.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

// A file keeps the first version until it needs a later one, so that older readers can load it.
constexpr int first_exclusions_version = 1;
constexpr int version_with_includes = 2;
constexpr int version_with_recovery = 3;
constexpr std::string_view header_opening = R"({"type":"header",)";
// No header is longer. More NULs than this once held lines, so they are damage.
constexpr std::size_t longest_torn_header = 512;
// Room for about a million skipped batches.
constexpr std::uint64_t most_exclusion_mebibytes = 512;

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
    layout.version = std::max(layout.version, header.version(version_with_recovery));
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

int version_for(const ExclusionLine& line) {
  const auto* skip = std::get_if<SkipLine>(&line);
  if (std::holds_alternative<RecoveryLine>(line) || (skip != nullptr && skip->keeps_generators))
    return version_with_recovery;
  return std::holds_alternative<IncludeLine>(line) ? version_with_includes
                                                   : first_exclusions_version;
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
  int version = layout.version;
  for (const ExclusionLine& line : lines) {
    if (version_for(line) > version) {
      version = version_for(line);
      add({{"type", "header"}, {"version", version}});
    }
    const Json json = line_to_json(line);
    line_from_json(json);
    add(json);
  }
  return from_utf8(text, layout.encoding);
}

std::string text_of_line(const ExclusionLine& line) { return dump_json(line_to_json(line)); }

// All of `acted_on` in its own order, since a line can supersede those above it. The other lines
// of `found` keep their places among them.
std::vector<ExclusionLine> with_lost_lines(std::span<const ExclusionLine> found,
                                           std::span<const ExclusionLine> acted_on) {
  std::map<std::string, std::deque<std::size_t>> unmatched;
  for (std::size_t place = 0; place < acted_on.size(); ++place) {
    unmatched[text_of_line(acted_on[place])].push_back(place);
  }
  std::vector<ExclusionLine> whole;
  std::size_t next = 0;
  for (const ExclusionLine& line : found) {
    std::deque<std::size_t>& places = unmatched[text_of_line(line)];
    if (places.empty()) {
      whole.push_back(line);
      continue;
    }
    for (; next <= places.front(); ++next) whole.push_back(acted_on[next]);
    places.pop_front();
  }
  for (; next < acted_on.size(); ++next) whole.push_back(acted_on[next]);
  return whole;
}

}  // namespace

std::filesystem::path exclusion_path(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? path / exclusion_file_name : path;
}

ExclusionRecord read_exclusions(const std::filesystem::path& file) {
  try {
    const std::string bytes = real_files().read_at_most(file, most_exclusion_mebibytes);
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

ExclusionFile::ExclusionFile(std::filesystem::path file, const DataOrder& order, Files& files,
                             std::function<void(std::string_view)> tell)
    : path_(std::move(file)), order_(order), files_(&files), tell_(std::move(tell)) {
  try {
    files_->create_folders(path_.parent_path());
    // A path that is no use is refused under its own name, and gets no lock file beside it.
    files_->open(path_);
    lock_.emplace(path_, files);
    std::unique_ptr<AppendFile> opened = open_file();
    std::string bytes = files_->read_at_most(path_, most_exclusion_mebibytes);
    TextLayout layout;
    std::tie(record_, layout) = parse_exclusions(bytes, path_);
    require_same_order(path_, record_.order, order_);
    if (const auto warning = lock_->warning()) record_.warnings.push_back(*warning);
    go_on_with(std::move(opened), std::move(bytes), record_, layout);
  } catch (const Error& error) {
    throw InputError(error.what());
  }
  // A header that has to be written again must say all that the first one did.
  for (const auto& [key, member] : data_order_fields) {
    if (!(order_.*member)) order_.*member = record_.order.*member;
  }
  acted_on_.assign(record_.exclusions.lines().begin(), record_.exclusions.lines().end());
}

// spikeguard 0.1 knows no lock file and locks this one, so that lock is taken too.
std::unique_ptr<AppendFile> ExclusionFile::open_file() {
  std::unique_ptr<AppendFile> file = files_->open(path_);
  if (file->try_lock() == Lock::held_by_another) throw locked_by_a_run(path_);
  if (!lock_->is_mandatory()) return file;
  // Such a lock would keep out every reader, this writer too.
  file.reset();
  return files_->open(path_);
}

void ExclusionFile::go_on_with(std::unique_ptr<AppendFile> file, std::string bytes,
                               ExclusionRecord& found, TextLayout layout) {
  if (layout.size < bytes.size()) file->truncate(layout.size);
  bytes.resize(layout.size);
  if (!layout.has_header) {
    const std::string header = format_exclusions(&order_, {}, layout);
    file->append(header);
    bytes += header;
    layout.line_open = false;
    found.order = order_;
  }
  // A killed writer's last line may still be in the cache only, and this run will act on it.
  file->sync();
  files_->sync_name(path_);

  knows_more_ = std::ranges::any_of(data_order_fields, [&](const auto& field) {
    return (order_.*field.second).has_value() && !(found.order.*field.second).has_value();
  });
  layout_ = layout;
  bytes_ = std::move(bytes);
  file_ = std::move(file);
}

void ExclusionFile::put_shown_order_in_header() {
  const std::optional<DataOrder> shown = std::exchange(shown_order_, std::nullopt);
  if (!shown || !parse_exclusions(bytes_, path_).first.exclusions.lines().empty()) return;
  bool is_news = false;
  for (const auto& [key, member] : data_order_fields) {
    if (!((*shown).*member) || order_.*member == (*shown).*member) continue;
    order_.*member = (*shown).*member;
    is_news = true;
  }
  if (is_news) write_anew({});
}

void ExclusionFile::append(std::span<const ExclusionLine> lines) {
  if (lines.empty()) return;
  lock_->keep();
  if (!file_ || file_->was_replaced() || file_->size() != bytes_.size()) repair();
  put_shown_order_in_header();
  try {
    write(lines);
  } catch (const Error&) {
    // NFS may learn only from the failed write that another host has replaced the file.
    if (!file_->was_replaced()) throw;
    lock_->keep();
    repair();
    write(lines);
  }
  acted_on_.insert(acted_on_.end(), lines.begin(), lines.end());
}

void ExclusionFile::secure() {
  lock_->keep();
  if (!file_ || file_->was_replaced() || files_->read_part(path_, 0, bytes_.size() + 1) != bytes_) {
    repair();
  }
}

void ExclusionFile::repair() {
  file_.reset();
  std::unique_ptr<AppendFile> file = open_file();
  const std::string bytes = files_->read_at_most(path_, most_exclusion_mebibytes);
  ExclusionRecord found;
  TextLayout layout;
  try {
    std::tie(found, layout) = parse_exclusions(bytes, path_);
    require_same_order(path_, found.order, order_);
  } catch (const InputError& error) {
    file.reset();
    const auto copy = start_over(bytes, acted_on_);
    tell_(fmt::format(
        "{}. The file was saved like that during the run, so it is kept as {}, and the run has "
        "written its own lines again",
        error.what(), printable(copy.native())));
    return;
  }

  const std::span<const ExclusionLine> present = found.exclusions.lines();
  const std::vector<ExclusionLine> whole = with_lost_lines(present, acted_on_);
  const std::span lost = std::span(whole).subspan(present.size());
  const std::string name = printable(path_.native());
  constexpr std::string_view advice =
      "To let batches back in, stop the run and use spikeguard include";
  if (!std::ranges::equal(present, std::span(whole).first(present.size()), {}, text_of_line,
                          text_of_line)) {
    file.reset();
    const auto copy = start_over(bytes, whole);
    tell_(fmt::format(
        "lines of {} that the run has acted on were removed, changed or moved, so they are written "
        "again, and the edited file is kept as {}. {}",
        name, printable(copy.native()), advice));
    return;
  }
  go_on_with(std::move(file), bytes, found, layout);
  try {
    if (!lost.empty()) write(lost);
  } catch (const Error&) {
    file_.reset();
    throw;
  }
  for (const std::string& warning : found.warnings) tell_(warning);
  if (lost.empty()) return;
  tell_(fmt::format("{} had lost {} of the lines that the run has acted on, and is whole again. {}",
                    name, lost.size(), advice));
}

// Returns where the old bytes are kept.
std::filesystem::path ExclusionFile::start_over(std::string_view old_bytes,
                                                std::span<const ExclusionLine> lines) {
  std::filesystem::path copy = EarlierFiles(path_, *files_).add(old_bytes);
  write_anew(lines);
  return copy;
}

void ExclusionFile::write_anew(std::span<const ExclusionLine> lines) {
  file_.reset();
  std::string bytes = format_exclusions(&order_, lines, {});
  files_->replace(path_, bytes);
  auto [written, layout] = parse_exclusions(bytes, path_);
  go_on_with(open_file(), std::move(bytes), written, layout);
}

void ExclusionFile::write(std::span<const ExclusionLine> lines) {
  const std::string bytes = format_exclusions(knows_more_ ? &order_ : nullptr, lines, layout_);
  try {
    file_->append(bytes);
    file_->sync();
  } catch (const Error& cause) {
    try {
      file_->truncate(bytes_.size());
      file_->sync();
    } catch (const Error&) {
      throw Error(cause);
    }
    throw;
  }
  bytes_ += bytes;
  layout_.line_open = false;
  for (const ExclusionLine& line : lines) {
    layout_.version = std::max(layout_.version, version_for(line));
  }
  knows_more_ = false;
}

}  // namespace spikeguard
