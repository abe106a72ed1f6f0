// Batch ranges from a user's words, and from Lightning's list.

#include <charconv>
#include <cmath>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::analysis {
namespace {

std::optional<std::int64_t> parse_index(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  std::int64_t index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  if (index < 0 || index > max_batch_by_hand) return std::nullopt;
  return index;
}

BatchRange parse_range(std::string_view text, std::string_view whole) {
  const std::size_t dash = text.find('-');
  const auto first = parse_index(text.substr(0, dash));
  const auto last = dash == std::string_view::npos ? first : parse_index(text.substr(dash + 1));
  if (!first || !last) {
    throw InputError(fmt::format("'{}' is not a range: write N or A-B, with numbers from 0 to {}",
                                 excerpt(whole), max_batch_by_hand));
  }
  if (*first > *last) {
    throw InputError(fmt::format("the range '{}' ends before it begins", excerpt(text)));
  }
  return {*first, *last};
}

// "12,000" reads as the two numbers 12 and 0, which is hardly what was meant.
void refuse_thousands(std::string_view rest, std::string_view whole) {
  if (rest.size() < 2 || rest[0] != '0' || rest[1] < '0' || rest[1] > '9') return;
  throw InputError(
      fmt::format("'{}': a comma separates ranges; write numbers without one", excerpt(whole)));
}

// The product of two such counts is still a batch index.
constexpr std::int64_t largest_count = 2'000'000'000;

void require_count(std::string_view flag, std::int64_t value, std::int64_t least) {
  if (value >= least && value <= largest_count) return;
  throw InputError(
      fmt::format("{} is {}, but must be from {} to {}", flag, value, least, largest_count));
}

std::vector<std::int64_t> read_micro_batches(const std::string& file) {
  const Json list = parse_json(read_text_file(file), file);
  if (!list.is_array()) {
    throw InputError(file + " is not what Lightning writes: a list of indices, such as [3, 4]");
  }
  std::vector<std::int64_t> indices;
  for (const Json& entry : list) {
    const double index = entry.is_number() ? entry.get<double>() : NAN;
    if (index != std::floor(index) || index < -1 || index > largest_count) {
      throw InputError(fmt::format("{}: {} is not a batch index", file,
                                   entry.is_primitive() ? excerpt(dump_json(entry))
                                                        : std::string("an ") + entry.type_name()));
    }
    // Lightning also lists the batch before a spike, even before the first.
    if (index >= 0) indices.push_back(static_cast<std::int64_t>(index));
  }
  return indices;
}

// The batches that hold the file's micro-batches, sorted and merged.
std::vector<BatchRange> lightning_batches(const LightningImport& lightning) {
  const auto& [file, epoch, accumulate, epoch_length] = lightning;
  require_count("--epoch", epoch, 0);
  require_count("--accumulate", accumulate, 1);
  require_count("--epoch-length", epoch_length.value_or(1), 1);
  if (epoch > 0 && !epoch_length) {
    throw InputError(fmt::format(
        "--epoch {} needs --epoch-length, to count the batches of the epochs before it", epoch));
  }
  // Lightning steps on an epoch's last micro-batches, even where they are fewer.
  const std::int64_t per_epoch = (epoch_length.value_or(0) + accumulate - 1) / accumulate;
  BatchSet set;
  for (const std::int64_t index : read_micro_batches(*file)) {
    if (epoch_length && index >= *epoch_length) {
      throw InputError(
          fmt::format("{} holds index {}, but --epoch-length is {}", *file, index, *epoch_length));
    }
    const std::int64_t batch = epoch * per_epoch + index / accumulate;
    set.insert({batch, batch});
  }
  return set.ranges();
}

}  // namespace

std::vector<BatchRange> parse_ranges(std::string_view text) {
  std::vector<BatchRange> ranges;
  for (std::string_view rest = text;;) {
    const std::size_t comma = rest.find(',');
    ranges.push_back(parse_range(rest.substr(0, comma), text));
    if (comma == std::string_view::npos) return ranges;
    rest.remove_prefix(comma + 1);
    refuse_thousands(rest, text);
  }
}

std::vector<ExcludeLine> lines_to_exclude(const std::vector<std::string>& words,
                                          const LightningImport& lightning,
                                          const std::string& note) {
  std::vector<ExcludeLine> lines;
  for (const std::string& word : words) {
    for (const BatchRange range : parse_ranges(word)) lines.push_back({range, note});
  }
  if (!lightning.file) return lines;
  const std::string source = fmt::format("from {}, epoch {}", *lightning.file, lightning.epoch);
  for (const BatchRange range : lightning_batches(lightning)) {
    lines.push_back({range, note.empty() ? source : note});
  }
  return lines;
}

}  // namespace spikeguard::analysis
