#pragma once

#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "probes/locator.hpp"
#include "probes/place.hpp"
#include "probes/suspects.hpp"
#include "probes/tap.hpp"
#include "probes/weak_map.hpp"

namespace spikeguard::probes {

/// Follows non-finite values from their birth: forward by the storage that holds them, which views
/// and in-place results share, and backward along the edges of the graph.
class Finder : public Observer {
 public:
  Finder(const torch::nn::Module& model, AnomalyOptions options);

  /// `source` is input, output or loss. Throws if the run is to stop.
  void check(const c10::IValue& value, const std::string& key, Finding::Source source);
  std::optional<Finding> finding();
  /// The finding, if it should have stopped the run and nobody has heard of it.
  std::optional<Finding> unheard();

  void before(const Call& call) override;
  void after(const Call& call, std::span<const at::Tensor> outputs) override;
  void scope_entered(std::uint64_t id, const torch::nn::Module* module,
                     std::string_view label) override;
  void scope_left(std::uint64_t id) override;
  bool follows_backward() const override { return true; }
  void node_ran(const NodeRun& run) override;

 private:
  using Node = torch::autograd::Node;

  void mark_timeline(std::string_view op = {});
  Finding locate(Finding finding, std::string_view op, const Place& place) const;
  Finding locate(Finding finding, Node& node, Node* enclosing = nullptr) const;
  SuspectPtr known_suspect(const at::Tensor& tensor) const;
  void attach(const at::Tensor& tensor, const SuspectPtr& suspect);
  SuspectPtr adopt(const at::Tensor& tensor, const Census& census, Finding stranger);
  std::vector<Carrier> carriers(const Call& call);
  void examine(const Call& call, std::span<const at::Tensor> outputs);
  void check_tensor(const at::Tensor& tensor, const std::string& key, Finding::Source source);
  void convict_for_loss(const Carrier& loss);

  void begin_backward(const Node& root);
  SuspectPtr arriving_suspect(const NodeRun& run);
  void examine_leaf(const NodeRun& run, const at::Tensor& leaf);
  void examine_node(const NodeRun& run);

  void announce();
  void stop_if_asked();

  AnomalyOptions options_;
  /// Engine threads, one for each device, report at once. `on_finding` may call back in.
  std::recursive_mutex mutex_;
  Locator locator_;
  Timeline timeline_;
  std::uint64_t thread_;
  Suspects suspects_;
  WeakMap<c10::StorageImpl, SuspectPtr> holders_;
  /// The inputs of the running operator, where it is about to overwrite one.
  std::vector<Carrier> overwritten_;
  bool patching_garbage_ = false;
  /// Non-finite scalars by the number of their node, since `backward` does not show the loss.
  std::unordered_map<std::uint64_t, Carrier> bad_scalars_;
  bool in_backward_ = false;
  std::unordered_map<const Node*, SuspectPtr> arriving_;
  /// For nodes shortly behind a `where`, how far.
  std::unordered_map<const Node*, int> behind_where_;
  std::exception_ptr callback_error_;
  bool heard_ = false;
};

}  // namespace spikeguard::probes
