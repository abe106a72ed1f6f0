#include "commands/lightning_import.hpp"

#include <cmath>

#include <fmt/format.h>

#include "commands/input_file.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard::cli {
namespace {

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

}  // namespace

std::vector<BatchRange> LightningImport::batches() const {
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

}  // namespace spikeguard::cli
