#include "recovery/checkpoint_folder.hpp"

#include <zlib.h>

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/format.h>
#include <boost/endian/arithmetic.hpp>

#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

using boost::endian::little_int64_t;
using boost::endian::little_uint32_t;
using boost::endian::little_uint64_t;

constexpr std::string_view checkpoint_magic = "SPKGCKPT";
constexpr std::uint32_t checkpoint_version = 1;
constexpr std::string_view checkpoint_prefix = "checkpoint-";

// Stands before each name in the table of sections.
struct SectionSizes {
  little_uint64_t name;
  little_uint64_t content;
};

std::string checkpoint_file_name(std::int64_t batch) {
  return fmt::format("{}{:012}.ckpt", checkpoint_prefix, batch);
}

// Only the exact name counts, so that a person's copies and other tools' files are left alone.
std::optional<std::int64_t> checkpoint_batch(std::string_view name, std::string_view suffix = {}) {
  if (!name.starts_with(checkpoint_prefix)) return std::nullopt;
  const auto batch = parse_digits(name.substr(0, name.find('.')).substr(checkpoint_prefix.size()));
  if (!batch || name != checkpoint_file_name(*batch).append(suffix)) return std::nullopt;
  return batch;
}

std::uint32_t extend_crc32(std::uint32_t crc, std::string_view bytes) {
  // zlib takes a null pointer as a request for the initial value.
  if (bytes.empty()) return crc;
  return static_cast<std::uint32_t>(
      ::crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

struct CheckpointHead {
  std::int64_t batch = 0;
  // The name and size of each, in the order of their contents.
  std::vector<std::pair<std::string, std::uint64_t>> sections;
};

// Reads a file piece by piece, so that each section is in memory once.
class CheckpointReader {
 public:
  CheckpointReader(Files& files, std::filesystem::path file)
      : files_(&files), file_(std::move(file)) {}

  std::string take(std::uint64_t size) {
    std::string bytes = peek(size);
    if (bytes.size() < size) damaged("it is cut short");
    offset_ += size;
    crc_ = extend_crc32(crc_, bytes);
    return bytes;
  }

  template <class Stored>
  Stored take() {
    return from_bytes<Stored>(take(sizeof(Stored)));
  }

  // Each checksum covers all bytes before it.
  void take_checksum() {
    const std::uint32_t expected = crc_;
    if (take<little_uint32_t>() != expected) damaged("it fails its checksum");
  }

  CheckpointHead take_head() {
    if (take(checkpoint_magic.size()) != checkpoint_magic) {
      damaged("it does not begin as a checkpoint does");
    }
    const std::uint32_t version = take<little_uint32_t>();
    take_checksum();
    if (version != checkpoint_version) {
      throw InputError(fmt::format(
          "{} has format version {}, and this spikeguard reads up to {}; upgrade spikeguard",
          printable(file_.native()), version, checkpoint_version));
    }
    CheckpointHead head{.batch = take<little_int64_t>()};
    const std::string table = take(take<little_uint64_t>());
    for (std::string_view rest = table; !rest.empty();) {
      const auto sizes = from_bytes<SectionSizes>(rest);
      if (rest.size() < sizeof sizes || sizes.name > rest.size() - sizeof sizes) {
        damaged("its table of sections is broken");
      }
      head.sections.emplace_back(rest.substr(sizeof sizes, sizes.name), sizes.content);
      rest.remove_prefix(sizeof sizes + sizes.name);
    }
    return head;
  }

  // No checksum can be taken after this.
  void skip(std::uint64_t size) { offset_ += size; }

  bool at_end() { return peek(1).empty(); }

  [[noreturn]] void damaged(std::string_view why) const {
    throw DamagedCheckpoint(fmt::format("{} is damaged: {}", printable(file_.native()), why));
  }

 private:
  std::string peek(std::uint64_t size) {
    try {
      return files_->read_part(file_, offset_, size);
    } catch (const Error& error) {
      throw DamagedCheckpoint(error.what());
    }
  }

  Files* files_;
  std::filesystem::path file_;
  std::uint64_t offset_ = 0;
  std::uint32_t crc_ = 0;
};

}  // namespace

CheckpointFolder::CheckpointFolder(std::filesystem::path folder, Files& files)
    : folder_(std::move(folder)), files_(&files) {}

std::vector<std::int64_t> CheckpointFolder::batches() const {
  std::vector<std::int64_t> found;
  for (const std::string& name : files_->list(folder_)) {
    if (const auto batch = checkpoint_batch(name)) found.push_back(*batch);
  }
  std::ranges::sort(found);
  return found;
}

std::filesystem::path CheckpointFolder::path(std::int64_t batch) const {
  return folder_ / checkpoint_file_name(batch);
}

void CheckpointFolder::write(std::int64_t batch,
                             const std::map<std::string, std::string_view>& sections) {
  if (batch < 0) throw InputError(fmt::format("there is no checkpoint for batch {}", batch));
  files_->create_folders(folder_);
  for (const std::string& name : files_->list(folder_)) {
    if (checkpoint_batch(name, partial_suffix)) files_->remove(folder_ / name);
  }

  std::string table;
  for (const auto& [name, content] : sections) {
    table.append(bytes_of(SectionSizes{name.size(), content.size()})).append(name);
  }
  std::string head(checkpoint_magic);
  head += bytes_of<little_uint32_t>(checkpoint_version);
  head += bytes_of<little_uint32_t>(extend_crc32(0, head));
  head += bytes_of<little_int64_t>(batch);
  head += bytes_of<little_uint64_t>(table.size());
  head += table;

  std::vector<std::string_view> pieces{head};
  for (const auto& section : sections) pieces.push_back(section.second);
  std::uint32_t crc = 0;
  for (const std::string_view piece : pieces) crc = extend_crc32(crc, piece);
  const std::string checksum = bytes_of<little_uint32_t>(crc);
  pieces.emplace_back(checksum);
  files_->replace(path(batch), pieces);
}

std::map<std::string, std::string> CheckpointFolder::read(std::int64_t batch) const {
  CheckpointReader reader(*files_, path(batch));
  const CheckpointHead head = reader.take_head();
  std::map<std::string, std::string> sections;
  for (const auto& [name, size] : head.sections) sections[name] = reader.take(size);
  reader.take_checksum();
  if (!reader.at_end()) reader.damaged("it goes on after its checksum");
  if (head.batch != batch) {
    reader.damaged(fmt::format("it was written at batch {} and renamed", head.batch));
  }
  return sections;
}

std::string CheckpointFolder::peek(std::int64_t batch, std::string_view section) const {
  CheckpointReader reader(*files_, path(batch));
  const CheckpointHead head = reader.take_head();
  if (head.batch != batch) reader.damaged("it was renamed");
  for (const auto& [name, size] : head.sections) {
    if (name == section) return reader.take(size);
    reader.skip(size);
  }
  reader.damaged(fmt::format("it lacks its {}", section));
}

void CheckpointFolder::remove(std::int64_t batch) {
  files_->remove(path(batch));
  files_->sync_name(path(batch));
}

}  // namespace spikeguard
