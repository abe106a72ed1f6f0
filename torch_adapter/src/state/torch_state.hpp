#pragma once

#include <map>
#include <optional>

#include "state/host_copy.hpp"

namespace spikeguard {

/// The engine's TrainingState for LibTorch.
class TorchState final : public detail::TrainingState {
 public:
  explicit TorchState(GuardedModel& model) : model_(model) {}

  std::unique_ptr<detail::StateSource> begin_save(detail::Scope scope) override;
  std::unique_ptr<detail::StateTarget> begin_load(std::string_view outline,
                                                  detail::Origin origin) override;
  void load_whole(const detail::WholeState& state, detail::Origin origin) override;
  std::uint64_t prepare_snapshot(detail::Scope scope) override;
  bool take_snapshot(int slot) override;
  void load_snapshot(int slot, bool in_place) override;
  void free_snapshot(int slot) override { snapshots_.erase(slot); }
  /// See `Adapter::swap_weights`.
  void swap_weights(int slot);
  std::map<std::string, double> settings() override;
  bool change_setting(const std::string& name, double value) override;

  HostCopier copier;
  /// The caller sets the rates before each step, so a checkpoint's never apply.
  bool rates_are_set_anew = false;

 private:
  struct Snapshot {
    std::optional<Capture> capture;
    HostCopy tensors;
    // The live tensors behind those copies that are of trained parameters.
    std::map<std::string, at::Tensor> weights;
  };

  template <class Visit>
  void for_each_group(Visit visit);

  GuardedModel& model_;
  std::optional<Capture> prepared_;
  std::map<int, Snapshot> snapshots_;
};

}  // namespace spikeguard
