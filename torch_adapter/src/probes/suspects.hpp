#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "probes/operator_traits.hpp"
#include "spikeguard/anomaly.hpp"

namespace spikeguard::probes {

/// How many elements of a tensor are NaN, +inf and -inf.
struct Census {
  std::int64_t nans = 0;
  std::int64_t positive = 0;
  std::int64_t negative = 0;

  bool clean() const { return !alarming() && negative == 0; }
  /// It holds something that no attention mask does.
  bool alarming() const { return nans > 0 || positive > 0; }
};

/// The birth of some non-finite values. The tensors that they spread to share it.
struct Suspect {
  enum class Kind { fault, maybe_mask, mask };

  Finding finding;
  Kind kind;
  std::uint64_t order;
  bool announced = false;
};
using SuspectPtr = std::shared_ptr<Suspect>;

/// A non-finite input of an operator.
struct Carrier {
  SuspectPtr suspect;
  Census census;
};

/// A forward operator that gave a non-finite output.
struct Evidence {
  OperatorTraits traits;
  std::span<const Carrier> inputs;
  /// The operator's scalar arguments.
  Census scalars;
  Census output;
  /// Autograd is on, and says that no parameter had a part in the output.
  bool constant = false;
  /// Describes the output; this costs passes over it.
  std::function<Finding()> finding;
};

/// Decides which of the births is to blame. A fault is blamed at once, and acquitted if the model
/// throws its values away. An infinity that may be a mask is blamed when it does harm.
class Suspects {
 public:
  SuspectPtr add(Finding finding, Suspect::Kind kind);
  /// Whose values the output holds.
  SuspectPtr trace(const Evidence& evidence);

  void blame(const SuspectPtr& suspect);
  void acquit(const SuspectPtr& suspect);
  /// Settles the matter; only the first call counts.
  void convict(const SuspectPtr& suspect);

  bool settled() const { return convicted_ != nullptr; }
  /// The one convicted, else the earliest that stands blamed, else null.
  SuspectPtr culprit() const;

 private:
  SuspectPtr trace_nan(const Evidence& evidence);
  SuspectPtr trace_infinity(const Evidence& evidence);

  std::vector<SuspectPtr> blamed_;
  SuspectPtr convicted_;
  std::uint64_t births_ = 0;
};

}  // namespace spikeguard::probes
