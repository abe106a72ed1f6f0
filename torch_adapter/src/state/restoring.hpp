#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "state/capture.hpp"

namespace spikeguard {

/// One rank's way back to a saved state: where each tensor goes, and whether it has arrived. Fill
/// the `targets`, by `write` or otherwise, and then call `finish`.
class Restoring final : public detail::StateTarget {
 public:
  /// Collective. Throws InputError on all ranks for what does not fit this run.
  Restoring(GuardedModel& model, Capture saved, detail::Origin origin);

  /// One for each saved entry: the live tensor where there is one that fits, or else a new one.
  const std::vector<at::Tensor>& targets() const { return targets_; }
  void write(std::size_t tensor, std::uint64_t offset, std::string_view bytes) override;
  void finish() override;

  /// Leaves alone the generators, the schedulers, and which parameters are frozen.
  bool in_place = false;

 private:
  void match_groups(std::size_t number);
  void require_same_names(const Capture& live) const;
  void choose_targets(const Capture& live);
  at::Tensor loaded(const std::string& name) const;
  void move_back_into_old_tensors();
  void load_optimizers();
  void load_the_rest();
  void check();

  GuardedModel& model_;
  Capture saved_;
  detail::Origin origin_;
  std::vector<at::Tensor> targets_;
  std::map<std::string, at::Tensor> targets_by_name_;
  // Where a store of the user's loads the trained tensors: the memory that each had before.
  std::map<std::string, at::Tensor> before_;
  at::Tensor staged_;
  std::vector<std::string> warnings_;
};

/// Collective. Loads a checkpoint of format version 1.
void load_whole_state(GuardedModel& model, const detail::WholeState& state, detail::Origin origin);

}  // namespace spikeguard
