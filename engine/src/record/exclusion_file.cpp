#include "record/exclusion_file.hpp"

#include <algorithm>
#include <system_error>
#include <utility>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {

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
