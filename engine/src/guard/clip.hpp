#pragma once

#include <algorithm>

namespace spikeguard {

/// What to multiply gradients by to clip them to `max_norm`; the formula is PyTorch's.
inline double clip_factor(double norm, double max_norm) {
  return std::min(1.0, max_norm / (norm + 1e-6));
}

}  // namespace spikeguard
