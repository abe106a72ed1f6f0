#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// A set of batch indices, stored as ranges: its cost does not depend on their length.
class BatchSet {
 public:
  void insert(BatchRange range);
  /// Takes out `batch` and all later ones.
  void erase_from(std::int64_t batch);

  /// The longest range in the set that holds `batch`.
  std::optional<BatchRange> range_around(std::int64_t batch) const;
  /// Sorted, with gaps between them.
  std::vector<BatchRange> ranges() const;

 private:
  std::map<std::int64_t, std::int64_t> last_by_first_;
};

}  // namespace spikeguard
