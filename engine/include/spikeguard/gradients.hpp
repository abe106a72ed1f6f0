#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "spikeguard/scan.hpp"

namespace spikeguard {

/// How a gradient is spread over the ranks when the guard sees it.
enum class Placement {
  /// Each rank has its own, and the guard has them averaged after the verdict.
  local,
  /// Already averaged: the same on every rank.
  replicated,
  /// Already averaged, and each rank holds a different part.
  sharded,
};

/// One rank's gradients, as a framework's adapter lends them to the guard for one check. The
/// guard decides what is done and in which order; the adapter only does it.
class Gradients {
 public:
  Gradients() = default;
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  virtual ~Gradients() = default;

  /// Whether any parameter has this placement, with a gradient or not. For `local`, the answer
  /// must be the same on every rank.
  virtual bool has(Placement placement) const = 0;
  virtual ScanResult scan(Placement placement) = 0;
  /// The parameter behind a `first_non_finite`.
  virtual std::string name(Placement placement, std::size_t tensor) const = 0;
  /// Each parameter's name and gradient norm. Asked only after an event.
  virtual std::vector<std::pair<std::string, double>> norms() = 0;
  /// The first trainable parameter whose own values are not finite. Asked only after an event.
  virtual std::optional<std::string> non_finite_weight() = 0;

  virtual void zero_non_finite(Placement placement) = 0;
  virtual void scale(Placement placement, double factor) = 0;
  /// Collective. Replaces the local gradients by their mean over the ranks.
  virtual void average() = 0;
};

}  // namespace spikeguard
