#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>

#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {

/// Tells a fault in a model's state from the infinities that healthy models hold on purpose, such
/// as an attention mask or the range of a quantization observer that has seen nothing yet.
class StateScan {
 public:
  explicit StateScan(detail::Adapter& adapter) : adapter_(adapter) {}

  /// Takes the buffers and frozen parameters that are not finite now to be meant so.
  void exempt_present(detail::BufferValues buffers);
  void withdraw_exemptions(std::span<const std::string> names);
  /// The name of this rank's first tensor that is not finite and should be.
  std::optional<std::string> first_fault(detail::BufferValues buffers) const;

 private:
  detail::Adapter& adapter_;
  std::set<std::string> exempt_;
};

/// Collective. Words for the fault of the lowest rank that has one, on every rank.
std::optional<std::string> fault_of_any_rank(Communicator& communicator,
                                             const std::optional<std::string>& own);

}  // namespace spikeguard
