#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <fmt/format.h>

#include "spikeguard/detail/text.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard {

/// Counts the batches that one rank alone spoilt, to point at a rank that keeps doing so.
class Suspects {
 public:
  /// Returns a report at a rank's third such batch and each time that count has doubled, if the
  /// other ranks together have far fewer.
  std::optional<std::string> count(const Event& event) {
    const bool sudden = event.kind == EventKind::spike || event.kind == EventKind::non_finite;
    if (!sudden || event.ranks.size() != 1 || event.host.empty()) return std::nullopt;
    Suspect& suspect = suspects_[event.ranks.front()];
    if (suspect.last_batch == event.batch) return std::nullopt;
    suspect.last_batch = event.batch;
    ++suspect.batches;
    ++total_;
    if (suspect.batches < suspect.report_at || 4 * suspect.batches < 3 * total_) {
      return std::nullopt;
    }
    suspect.report_at = 2 * suspect.batches;
    return fmt::format(
        "rank {} on host {} was at fault in {} of the {} batches that a single rank spoilt; check "
        "its hardware and its data",
        event.ranks.front(), printable(event.host), suspect.batches, total_);
  }

 private:
  struct Suspect {
    std::int64_t batches = 0;
    std::int64_t report_at = 3;
    std::int64_t last_batch = -1;
  };
  std::map<int, Suspect> suspects_;
  std::int64_t total_ = 0;
};

}  // namespace spikeguard
