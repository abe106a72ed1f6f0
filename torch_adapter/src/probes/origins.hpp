#pragma once

// Where NaNs and infinities were born, which birth is to blame, and how to say so.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "probes/tap.hpp"
#include "spikeguard/anomaly.hpp"

namespace spikeguard::probes {

/// The birth of some non-finite values. The tensors that they spread to share it.
struct Origin {
  enum class Kind { fault, maybe_mask, mask };

  Finding finding;
  Kind kind;
  std::uint64_t order;
  bool announced = false;
};
using OriginPtr = std::shared_ptr<Origin>;

/// A non-finite input of an operator.
struct BadInput {
  OriginPtr origin;
  BadCounts counts;
};

/// A forward operator that gave a non-finite output.
struct BadOutput {
  OperatorTraits traits;
  std::span<const BadInput> inputs;
  /// The operator's scalar arguments.
  BadCounts scalars;
  /// The output's own elements.
  BadCounts counts;
  /// Autograd is on, and says that no parameter had a part in the output.
  bool constant = false;
  /// Describes the output; this costs passes over it.
  std::function<Finding()> finding;
};

/// The origins that stand blamed, earliest first. A fault is blamed at once, and let off if the
/// model throws its values away. An infinity that may be a mask is blamed when it does harm.
class BlamedOrigins {
 public:
  OriginPtr add(Finding finding, Origin::Kind kind);
  /// Whose values the output holds.
  OriginPtr trace(const BadOutput& output);

  void blame(const OriginPtr& origin);
  void drop_blame(const OriginPtr& origin);
  /// Settles the matter; only the first call counts.
  void settle_on(const OriginPtr& origin);

  bool settled() const { return settled_on_ != nullptr; }
  /// The one settled on, else the earliest that stands blamed, else null.
  OriginPtr first_blamed() const;

 private:
  OriginPtr trace_nan(const BadOutput& output);
  OriginPtr trace_infinity(const BadOutput& output);

  std::vector<OriginPtr> blamed_;
  OriginPtr settled_on_;
  std::uint64_t births_ = 0;
};

/// Such as "aten::log after `blocks.0.norm`", or "the input `batch.mask`".
std::string name_origin(const Finding& finding);

/// Adds a clause to the finding's note.
void add_note(Finding& finding, std::string_view clause);

}  // namespace spikeguard::probes
