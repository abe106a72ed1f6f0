#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "detector/saved_fields.hpp"

namespace spikeguard {

/// The last few times that a signal stood out in one way, and by how much. Time is counted in that
/// signal's values.
class Recurrence {
 public:
  struct Sighting {
    std::int64_t at = 0;
    double size = 0;
    /// The worst rank; -1 for the mean of all.
    int rank = -1;
  };

  static constexpr int enough = 4;

  /// It is frequent from this many times in a thousand values.
  explicit Recurrence(int frequent = enough) : frequent_(frequent) {}

  bool has_few() const { return count_ < enough / 2; }
  /// Whether it has happened often enough to be taken for part of the data.
  bool recurs(std::int64_t now) const { return std::ssize(since(now - long_ago)) >= enough; }
  /// Whether it happens so often that a report of each time would be noise.
  bool is_frequent(std::int64_t now) const {
    return std::ssize(since(now - lately)) >= frequent_ ||
           std::ssize(since(now - long_ago)) == capacity;
  }
  /// Whether the user was told that it is frequent, and it has not stopped since.
  bool is_known(std::int64_t now) const { return told_ && recurs(now); }
  /// Whether a further sighting is worth an exchange between the ranks.
  bool is_stale(std::int64_t now) const { return since(now - (lately / capacity)).empty(); }

  /// The second largest size, since what was seen only once has not recurred.
  double ceiling(std::int64_t now) const {
    double largest = 0;
    double second = 0;
    for (const Sighting& each : since(now - long_ago)) {
      second = std::max(second, std::min(largest, each.size));
      largest = std::max(largest, each.size);
    }
    return second;
  }
  bool is_of_one_rank() const {
    return std::ranges::all_of(all(), [&](const Sighting& each) {
      return each.rank >= 0 && each.rank == sightings_[0].rank;
    });
  }

  /// `told` says that the user was just told that it is frequent.
  void note(const Sighting& sighting, bool told) {
    told_ = told || is_known(sighting.at);
    if (count_ == capacity) std::shift_left(sightings_.begin(), sightings_.begin() + count_--, 1);
    sightings_[count_++] = sighting;
  }

  Json save() const {
    Json list = Json::array();
    for (const Sighting& each : all()) {
      list.push_back({{"at", each.at}, {"size", each.size}, {"rank", each.rank}});
    }
    return {{"told", told_}, {"sightings", list}};
  }
  /// Throws InputError.
  void load(const Fields& state) {
    *this = Recurrence(frequent_);
    for (const Json& item : state.array("sightings")) {
      const Fields each(item, "sightings.");
      note({read_saved_count(each, "at"),
            read_saved_number(each, "size", 0, std::numeric_limits<double>::max()),
            each.small_integer("rank")},
           false);
    }
    told_ = state.boolean("told");
  }

 private:
  static constexpr int capacity = 16;
  static constexpr std::int64_t lately = 1024;
  static constexpr std::int64_t long_ago = capacity * lately;

  std::span<const Sighting> all() const { return std::span(sightings_).first(count_); }
  std::span<const Sighting> since(std::int64_t time) const {
    std::span<const Sighting> recent = all();
    while (!recent.empty() && recent.front().at < time) recent = recent.subspan(1);
    return recent;
  }

  int frequent_;
  /// Oldest first.
  std::array<Sighting, capacity> sightings_;
  int count_ = 0;
  bool told_ = false;
};

}  // namespace spikeguard
