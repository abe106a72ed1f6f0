#include "spikeguard/anomaly.hpp"

#include <algorithm>
#include <exception>
#include <iostream>
#include <mutex>
#include <unordered_map>
#include <utility>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "probes/locator.hpp"
#include "probes/origins.hpp"

namespace spikeguard {
namespace probes {
namespace {

using Source = Finding::Source;

c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  if (tensor.is_sparse()) return storage_of(tensor._values());
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

bool is_view_of_input(const at::Tensor& output, const Call& call) {
  const auto* storage = storage_of(output);
  return storage && std::ranges::count(call.inputs, storage, storage_of) > 0;
}

const at::Tensor* leaf_of(const torch::autograd::Node* node) {
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator ? &accumulator->variable : nullptr;
}

Finding placed(Finding finding, std::string_view op, const Place& place) {
  finding.op = op;
  finding.module = place.module;
  finding.exact = place.exact;
  finding.after = place.after;
  return finding;
}

/// An autograd node's name. For a custom Function, that is the name of the user's class.
std::string short_node_name(std::string name) {
  constexpr std::string_view wrapper = "torch::autograd::CppNode<";
  constexpr std::string_view anonymous = "(anonymous namespace)::";
  if (name.starts_with(wrapper))
    name = name.substr(wrapper.size(), name.size() - wrapper.size() - 1);
  if (const auto at = name.find(anonymous); at != name.npos) name.erase(at, anonymous.size());
  return name;
}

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
  Finding locate(Finding finding, Node& node, Node* enclosing = nullptr) const;
  OriginPtr known_origin(const at::Tensor& tensor) const;
  void attach(const at::Tensor& tensor, const OriginPtr& origin);
  OriginPtr adopt(const at::Tensor& tensor, const BadCounts& counts, Finding as_met);
  std::vector<BadInput> bad_inputs(const Call& call);
  void examine(const Call& call, std::span<const at::Tensor> outputs);
  void check_tensor(const at::Tensor& tensor, const std::string& key, Finding::Source source);
  void settle_for_loss(const BadInput& loss);

  void begin_backward(const Node& root);
  OriginPtr arriving_origin(const NodeRun& run);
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
  BlamedOrigins origins_;
  WeakMap<c10::StorageImpl, OriginPtr> holders_;
  /// The inputs of the running operator, where it is about to overwrite one.
  std::vector<BadInput> overwritten_;
  bool patching_garbage_ = false;
  /// Non-finite scalars by the number of their node, since `backward` does not show the loss.
  std::unordered_map<std::uint64_t, BadInput> bad_scalars_;
  bool in_backward_ = false;
  std::unordered_map<const Node*, OriginPtr> arriving_;
  /// For nodes shortly behind a `where`, how far.
  std::unordered_map<const Node*, int> behind_where_;
  std::exception_ptr callback_error_;
  bool heard_ = false;
};

Finder::Finder(const torch::nn::Module& model, AnomalyOptions options)
    : options_(std::move(options)),
      locator_(model),
      thread_(at::RecordFunction::currentThreadId()) {
  mark_timeline();
}

void Finder::mark_timeline(std::string_view op) {
  timeline_.mark(at::sequence_number::peek(), op, locator_.place());
}

Finding Finder::locate(Finding finding, Node& node, Node* enclosing) const {
  const Node& recorded = enclosing ? *enclosing : node;
  const auto* entry =
      recorded.thread_id() == thread_ ? timeline_.find(recorded.sequence_nr()) : nullptr;
  finding.node = short_node_name(node.name());
  if (entry && !entry->op.empty() && !enclosing) {
    return placed(std::move(finding), entry->op, entry->place);
  }
  // No operator was seen making this node, but it may lead straight to a parameter.
  for (const auto& edge : node.next_edges()) {
    const auto* leaf = leaf_of(edge.function.get());
    if (const auto* held = leaf ? locator_.source_of(*leaf) : nullptr) {
      return placed(std::move(finding), "", {locator_.modules()[held->owners.front()].path, true});
    }
  }
  if (entry) return placed(std::move(finding), "", entry->place);
  add_note(finding, "its forward pass ran before the probes were on");
  return placed(std::move(finding), "", {"", true});
}

OriginPtr Finder::known_origin(const at::Tensor& tensor) const {
  const auto* origin = holders_.find(storage_of(tensor));
  return origin ? *origin : nullptr;
}

void Finder::attach(const at::Tensor& tensor, const OriginPtr& origin) {
  if (auto* storage = storage_of(tensor)) holders_.set(storage, origin);
}

/// Explains values that no operator was seen making. `as_met` says how they were met.
OriginPtr Finder::adopt(const at::Tensor& tensor, const BadCounts& counts, Finding as_met) {
  Finding finding = measure(tensor, counts);
  finding.source = as_met.source;
  finding.key = std::move(as_met.key);
  finding = placed(std::move(finding), as_met.op, {as_met.module, as_met.exact, as_met.after});
  bool fault = counts.nans > 0;
  const auto maker = (tensor.is_view() ? tensor._base() : tensor).grad_fn();
  if (const auto* held = locator_.source_of(tensor)) {
    const auto own = count_bad_values(held->tensor);
    if (!own.clean()) {
      finding = placed(measure(held->tensor, own), as_met.op, locator_.place());
    }
    finding.source = held->is_buffer ? Source::buffer : Source::parameter;
    finding.key = held->name;
    fault = fault || !held->is_buffer;
  } else if (maker && maker->thread_id() == thread_ && timeline_.find(maker->sequence_nr())) {
    // A custom Function wrote it with a kernel of its own.
    finding = locate(measure(tensor, counts), *maker);
    finding.op = finding.op.empty() ? finding.node : finding.op;
    finding.node.clear();
    fault = counts.alarming();
  }
  auto origin =
      origins_.add(std::move(finding), fault ? Origin::Kind::fault : Origin::Kind::maybe_mask);
  attach(tensor, origin);
  return origin;
}

std::vector<BadInput> Finder::bad_inputs(const Call& call) {
  std::span inputs(call.inputs);
  if (call.traits.overwrites && !inputs.empty()) inputs = inputs.subspan(1);
  if (call.writes_out && !inputs.empty()) inputs = inputs.first(inputs.size() - 1);
  std::vector<BadInput> found;
  for (const auto& input : inputs) {
    const auto counts = count_bad_values(input);
    if (counts.clean()) continue;
    auto origin = known_origin(input);
    if (!origin && call.traits.patches && &input == inputs.data() && !input.requires_grad()) {
      // Perhaps a buffer from `empty` that is being filled piece by piece.
      patching_garbage_ = true;
      continue;
    }
    if (!origin) {
      origin = adopt(input, counts, placed({.source = Source::input}, call.name, locator_.place()));
    }
    found.push_back({std::move(origin), counts});
  }
  return found;
}

void Finder::before(const Call& call) {
  const std::lock_guard lock(mutex_);
  if (origins_.settled()) return;
  in_backward_ = false;
  patching_garbage_ = false;
  locator_.enter(call);
  mark_timeline(call.name);
  if (!call.traits.allocates && (call.traits.in_place || call.writes_out)) {
    overwritten_ = bad_inputs(call);
  }
}

void Finder::after(const Call& call, std::span<const at::Tensor> outputs) {
  const std::lock_guard lock(mutex_);
  if (origins_.settled()) return;
  if (!call.traits.allocates && !outputs.empty()) examine(call, outputs);
  locator_.leave(call, outputs);
  mark_timeline();
  announce();
}

void Finder::examine(const Call& call, std::span<const at::Tensor> outputs) {
  const bool writes = call.traits.in_place || call.writes_out;
  if (patching_garbage_ && overwritten_.empty()) return;
  std::optional<std::vector<BadInput>> inputs;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& output = outputs[i];
    if (!output.defined() || (!writes && is_view_of_input(output, call))) continue;
    const auto counts = count_bad_values(output);
    if (counts.clean()) continue;
    if (!inputs) inputs = writes ? overwritten_ : bad_inputs(call);
    const auto describe_output = [&] {
      auto finding = placed(measure(output, counts), call.name, locator_.place());
      finding.output = static_cast<int>(i);
      return finding;
    };
    const auto origin = origins_.trace({.traits = call.traits,
                                        .inputs = *inputs,
                                        .scalars = call.scalars,
                                        .counts = counts,
                                        .constant = call.grad_enabled && !output.requires_grad(),
                                        .finding = describe_output});
    attach(output, origin);
    if (output.numel() == 1 && output.grad_fn()) {
      bad_scalars_[output.grad_fn()->sequence_nr()] = {origin, counts};
    }
  }
  if (inputs || !call.traits.selects || !outputs.front().is_floating_point()) return;
  for (const auto& input : call.inputs) origins_.drop_blame(known_origin(input));
}

void Finder::scope_entered(std::uint64_t id, const torch::nn::Module* module,
                           std::string_view label) {
  const std::lock_guard lock(mutex_);
  locator_.enter_scope(id, module, label);
  mark_timeline();
}

void Finder::scope_left(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  locator_.leave_scope(id);
  mark_timeline();
}

void Finder::check(const c10::IValue& value, const std::string& key, Source source) {
  const std::lock_guard lock(mutex_);
  const Unobserved unobserved;
  if (source == Source::input) {
    locator_.restart();
    mark_timeline();
  }
  for_each_tensor(value, key, [&](const at::Tensor& tensor, const std::string& name) {
    if (!origins_.settled()) check_tensor(tensor, name, source);
  });
  announce();
  stop_if_asked();
}

void Finder::check_tensor(const at::Tensor& tensor, const std::string& key, Source source) {
  const auto counts = count_bad_values(tensor);
  if (counts.clean()) return;
  auto origin = known_origin(tensor);
  // A batch's memory may be used again for the next, so its key is taken afresh.
  if (source == Source::input && origin && origin->finding.source == source) origin = nullptr;
  const bool was_known = origin != nullptr;
  if (!was_known) origin = adopt(tensor, counts, {.source = source, .key = key});

  if (source == Source::loss) {
    settle_for_loss({origin, counts});
  } else if (source == Source::input) {
    if (origin->kind == Origin::Kind::fault) origins_.blame(origin);
  } else if (counts.alarming() || origin->kind == Origin::Kind::fault) {
    if (origin->finding.source != source) {
      add_note(origin->finding, "it reached the output `" + key + "`");
    }
    origins_.settle_on(origin);
  }
}

void Finder::settle_for_loss(const BadInput& loss) {
  if (loss.origin->kind != Origin::Kind::mask) return origins_.settle_on(loss.origin);
  Finding finding{.source = Source::loss, .infinities = 1};
  add_note(finding, "it takes in values masked by " + name_origin(loss.origin->finding));
  origins_.settle_on(origins_.add(std::move(finding), Origin::Kind::fault));
}

void Finder::node_ran(const NodeRun& run) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(in_backward_, true)) begin_backward(run.node);
  if (!origins_.settled()) {
    const auto* leaf = leaf_of(&run.node);
    leaf ? examine_leaf(run, *leaf) : examine_node(run);
  }
  announce();
  // Until it reaches a leaf, a gradient may still be discarded, as by the `relu` in sqrt(relu(x)).
  if (origins_.settled() || callback_error_) stop_if_asked();
}

void Finder::begin_backward(const Node& root) {
  const auto loss = bad_scalars_.find(root.sequence_nr());
  if (loss != bad_scalars_.end()) settle_for_loss(loss->second);
  origins_.settle_on(origins_.first_blamed());
  bad_scalars_.clear();
  arriving_.clear();
  behind_where_.clear();
}

/// Null if the gradients that the node was given are finite.
OriginPtr Finder::arriving_origin(const NodeRun& run) {
  for (std::size_t i = 0; i < run.inputs.size(); ++i) {
    const auto counts = count_bad_values(run.inputs[i]);
    if (counts.clean()) continue;
    for (const Node* node : {&run.node, run.enclosing}) {
      if (const auto known = arriving_.find(node); known != arriving_.end()) return known->second;
    }
    auto finding = measure(run.inputs[i], counts);
    finding.source = Source::backward;
    finding.output = static_cast<int>(i);
    add_note(finding, "it was in the gradient on arrival, from a hook or a sum of gradients");
    return origins_.add(locate(std::move(finding), run.node, run.enclosing), Origin::Kind::fault);
  }
  return nullptr;
}

void Finder::examine_leaf(const NodeRun& run, const at::Tensor& leaf) {
  locator_.restart();
  const bool expected = arriving_.contains(&run.node);
  auto origin = arriving_origin(run);
  if (!origin) {
    const auto counts = count_bad_values(leaf.grad());
    if (counts.clean()) return;
    auto finding = measure(leaf.grad(), counts);
    finding.source = Source::backward;
    add_note(finding, "it came from adding to the gradient that was there");
    origin = origins_.add(std::move(finding), Origin::Kind::fault);
  }
  const auto* held = locator_.source_of(leaf);
  auto& finding = origin->finding;
  if (!expected) {
    const auto owner = held ? held->owners.front() : 0;
    finding = placed(std::move(finding), "", {locator_.modules()[owner].path, true});
    finding.node = "AccumulateGrad";
  }
  if (held) add_note(finding, "it reached the gradient of `" + held->name + "`");
  origins_.settle_on(origin);
}

void Finder::examine_node(const NodeRun& run) {
  constexpr int longest_branch = 3;
  const auto behind = behind_where_.extract(&run.node);
  const int distance = behind ? behind.mapped() + 1 : 0;
  const bool in_branch =
      behind ? distance < longest_branch : run.node.name().starts_with("WhereBackward");
  OriginPtr origin;
  for (std::size_t i = 0; i < run.outputs.size(); ++i) {
    const Node* next = run.node.next_edge(i).function.get();
    if (!next) continue;
    if (in_branch) behind_where_[next] = distance;
    const auto counts = count_bad_values(run.outputs[i]);
    if (counts.clean()) continue;
    if (!origin) origin = arriving_origin(run);
    if (!origin) {
      auto finding = locate(measure(run.outputs[i], counts), run.node, run.enclosing);
      finding.source = Source::backward;
      finding.output = static_cast<int>(i);
      if (behind && counts.nans > 0) {
        add_note(finding, "it feeds aten::where, whose unused branch is still differentiated");
      }
      origin = origins_.add(std::move(finding), Origin::Kind::fault);
    }
    origins_.blame(origin);
    arriving_.try_emplace(next, origin);
  }
  const auto arrived = arriving_.extract(&run.node);
  if (arrived && !origin) origins_.drop_blame(arrived.mapped());
}

void Finder::announce() {
  const auto origin = origins_.first_blamed();
  if (!origin || std::exchange(origin->announced, true) || !options_.on_finding) return;
  try {
    options_.on_finding(origin->finding);
  } catch (...) {
    // LibTorch would swallow it here.
    callback_error_ = std::current_exception();
  }
}

void Finder::stop_if_asked() {
  if (callback_error_) {
    heard_ = true;
    std::rethrow_exception(std::exchange(callback_error_, nullptr));
  }
  if (!options_.stop || !origins_.first_blamed()) return;
  origins_.settle_on(origins_.first_blamed());
  throw AnomalyError(*finding());
}

std::optional<Finding> Finder::finding() {
  const std::lock_guard lock(mutex_);
  const auto origin = origins_.first_blamed();
  if (!origin) return std::nullopt;
  heard_ = true;
  return origin->finding;
}

std::optional<Finding> Finder::unheard() {
  const std::lock_guard lock(mutex_);
  return options_.stop && !heard_ ? finding() : std::nullopt;
}

}  // namespace
}  // namespace probes

AnomalyError::AnomalyError(Finding finding)
    : Error(describe(finding)), finding_(std::make_shared<const Finding>(std::move(finding))) {}

class DetectAnomaly::Impl {
 public:
  Impl(const torch::nn::Module& model, AnomalyOptions options)
      : finder(std::make_shared<probes::Finder>(model, std::move(options))), tap(finder) {}

  /// Shared, since an engine thread can still be in a node after `backward` has thrown.
  std::shared_ptr<probes::Finder> finder;
  probes::Tap tap;
};

DetectAnomaly::DetectAnomaly(const torch::nn::Module& model, AnomalyOptions options)
    : impl_(std::make_unique<Impl>(model, std::move(options))) {}

DetectAnomaly::~DetectAnomaly() {
  if (const auto finding = impl_->finder->unheard()) {
    std::cerr << "spikeguard: " << describe(*finding) << '\n';
  }
}

void DetectAnomaly::check_input(const c10::IValue& value, std::string_view key) {
  impl_->finder->check(value, std::string(key), Finding::Source::input);
}

void DetectAnomaly::check_output(const c10::IValue& value, std::string_view key) {
  impl_->finder->check(value, std::string(key), Finding::Source::output);
}

void DetectAnomaly::check_loss(const c10::IValue& loss) {
  impl_->finder->check(loss, "", Finding::Source::loss);
}

std::optional<Finding> DetectAnomaly::finding() const { return impl_->finder->finding(); }

}  // namespace spikeguard
