#pragma once

#include <variant>

#include "detector/adaptive_rule.hpp"
#include "detector/lightning_rule.hpp"
#include "spikeguard/detail/json.hpp"
#include "spikeguard/detector.hpp"

namespace spikeguard {

struct Detector::Impl {
  Impl(const DetectorOptions& chosen, int rank_count);

  Json save() const;
  /// A new detector with these options and the saved state. Throws InputError.
  Impl loaded(const Json& state) const;

  DetectorOptions options;
  int ranks;
  std::variant<AdaptiveRule, LightningRule> rule;
};

}  // namespace spikeguard
