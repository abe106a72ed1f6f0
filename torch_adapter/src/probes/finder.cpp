#include "probes/finder.hpp"

#include <algorithm>
#include <utility>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "probes/values.hpp"
#include "probes/wording.hpp"

namespace spikeguard::probes {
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

}  // namespace

Finder::Finder(const torch::nn::Module& model, AnomalyOptions options)
    : options_(std::move(options)),
      locator_(model),
      thread_(at::RecordFunction::currentThreadId()) {
  mark_timeline();
}

void Finder::mark_timeline(std::string_view op) {
  timeline_.mark(at::sequence_number::peek(), op, locator_.place());
}

Finding Finder::locate(Finding finding, std::string_view op, const Place& place) const {
  finding.op = op;
  finding.module = place.module;
  finding.exact = place.exact;
  finding.after = place.after;
  return finding;
}

Finding Finder::locate(Finding finding, Node& node, Node* enclosing) const {
  const Node& recorded = enclosing ? *enclosing : node;
  const auto* entry =
      recorded.thread_id() == thread_ ? timeline_.find(recorded.sequence_nr()) : nullptr;
  finding.node = short_node_name(node.name());
  if (entry && !entry->op.empty() && !enclosing) {
    return locate(std::move(finding), entry->op, entry->place);
  }
  // No operator was seen making this node, but it may lead straight to a parameter.
  for (const auto& edge : node.next_edges()) {
    const auto* leaf = leaf_of(edge.function.get());
    if (const auto* held = leaf ? locator_.source_of(*leaf) : nullptr) {
      return locate(std::move(finding), "", {locator_.modules()[held->owners.front()].path, true});
    }
  }
  if (entry) return locate(std::move(finding), "", entry->place);
  add_note(finding, "its forward pass ran before the probes were on");
  return locate(std::move(finding), "", {"", true});
}

SuspectPtr Finder::known_suspect(const at::Tensor& tensor) const {
  const auto* suspect = holders_.find(storage_of(tensor));
  return suspect ? *suspect : nullptr;
}

void Finder::attach(const at::Tensor& tensor, const SuspectPtr& suspect) {
  if (auto* storage = storage_of(tensor)) holders_.set(storage, suspect);
}

/// Explains values that no operator was seen making. `stranger` says how they were met.
SuspectPtr Finder::adopt(const at::Tensor& tensor, const Census& census, Finding stranger) {
  Finding finding = measure(tensor, census);
  finding.source = stranger.source;
  finding.key = std::move(stranger.key);
  finding =
      locate(std::move(finding), stranger.op, {stranger.module, stranger.exact, stranger.after});
  bool fault = census.nans > 0;
  const auto maker = (tensor.is_view() ? tensor._base() : tensor).grad_fn();
  if (const auto* held = locator_.source_of(tensor)) {
    const auto own = take_census(held->tensor);
    if (!own.clean()) {
      finding = locate(measure(held->tensor, own), stranger.op, locator_.place());
    }
    finding.source = held->is_buffer ? Source::buffer : Source::parameter;
    finding.key = held->name;
    fault = fault || !held->is_buffer;
  } else if (maker && maker->thread_id() == thread_ && timeline_.find(maker->sequence_nr())) {
    // A custom Function wrote it with a kernel of its own.
    finding = locate(measure(tensor, census), *maker);
    finding.op = finding.op.empty() ? finding.node : finding.op;
    finding.node.clear();
    fault = census.alarming();
  }
  auto suspect =
      suspects_.add(std::move(finding), fault ? Suspect::Kind::fault : Suspect::Kind::maybe_mask);
  attach(tensor, suspect);
  return suspect;
}

std::vector<Carrier> Finder::carriers(const Call& call) {
  std::span inputs(call.inputs);
  if (call.traits.overwrites && !inputs.empty()) inputs = inputs.subspan(1);
  if (call.writes_out && !inputs.empty()) inputs = inputs.first(inputs.size() - 1);
  std::vector<Carrier> found;
  for (const auto& input : inputs) {
    const auto census = take_census(input);
    if (census.clean()) continue;
    auto suspect = known_suspect(input);
    if (!suspect && call.traits.patches && &input == inputs.data() && !input.requires_grad()) {
      // Perhaps a buffer from `empty` that is being filled piece by piece.
      patching_garbage_ = true;
      continue;
    }
    if (!suspect) {
      suspect =
          adopt(input, census, locate({.source = Source::input}, call.name, locator_.place()));
    }
    found.push_back({std::move(suspect), census});
  }
  return found;
}

void Finder::before(const Call& call) {
  const std::lock_guard lock(mutex_);
  if (suspects_.settled()) return;
  in_backward_ = false;
  patching_garbage_ = false;
  locator_.enter(call);
  mark_timeline(call.name);
  if (!call.traits.allocates && (call.traits.in_place || call.writes_out)) {
    overwritten_ = carriers(call);
  }
}

void Finder::after(const Call& call, std::span<const at::Tensor> outputs) {
  const std::lock_guard lock(mutex_);
  if (suspects_.settled()) return;
  if (!call.traits.allocates && !outputs.empty()) examine(call, outputs);
  locator_.leave(call, outputs);
  mark_timeline();
  announce();
}

void Finder::examine(const Call& call, std::span<const at::Tensor> outputs) {
  const bool writes = call.traits.in_place || call.writes_out;
  if (patching_garbage_ && overwritten_.empty()) return;
  std::optional<std::vector<Carrier>> inputs;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& output = outputs[i];
    if (!output.defined() || (!writes && is_view_of_input(output, call))) continue;
    const auto census = take_census(output);
    if (census.clean()) continue;
    if (!inputs) inputs = writes ? overwritten_ : carriers(call);
    const auto describe_output = [&] {
      auto finding = locate(measure(output, census), call.name, locator_.place());
      finding.output = static_cast<int>(i);
      return finding;
    };
    const auto suspect = suspects_.trace({.traits = call.traits,
                                          .inputs = *inputs,
                                          .scalars = call.scalars,
                                          .output = census,
                                          .constant = call.grad_enabled && !output.requires_grad(),
                                          .finding = describe_output});
    attach(output, suspect);
    if (output.numel() == 1 && output.grad_fn()) {
      bad_scalars_[output.grad_fn()->sequence_nr()] = {suspect, census};
    }
  }
  if (inputs || !call.traits.selects || !outputs.front().is_floating_point()) return;
  for (const auto& input : call.inputs) suspects_.acquit(known_suspect(input));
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
    if (!suspects_.settled()) check_tensor(tensor, name, source);
  });
  announce();
  stop_if_asked();
}

void Finder::check_tensor(const at::Tensor& tensor, const std::string& key, Source source) {
  const auto census = take_census(tensor);
  if (census.clean()) return;
  auto suspect = known_suspect(tensor);
  // A batch's memory may be used again for the next, so its key is taken afresh.
  if (source == Source::input && suspect && suspect->finding.source == source) suspect = nullptr;
  const bool was_known = suspect != nullptr;
  if (!was_known) suspect = adopt(tensor, census, {.source = source, .key = key});

  if (source == Source::loss) {
    convict_for_loss({suspect, census});
  } else if (source == Source::input) {
    if (suspect->kind == Suspect::Kind::fault) suspects_.blame(suspect);
  } else if (census.alarming() || suspect->kind == Suspect::Kind::fault) {
    if (suspect->finding.source != source) {
      add_note(suspect->finding, "it reached the output `" + key + "`");
    }
    suspects_.convict(suspect);
  }
}

void Finder::convict_for_loss(const Carrier& loss) {
  if (loss.suspect->kind != Suspect::Kind::mask) return suspects_.convict(loss.suspect);
  Finding finding{.source = Source::loss, .infinities = 1};
  add_note(finding, "it takes in values masked by " + name_origin(loss.suspect->finding));
  suspects_.convict(suspects_.add(std::move(finding), Suspect::Kind::fault));
}

void Finder::node_ran(const NodeRun& run) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(in_backward_, true)) begin_backward(run.node);
  if (!suspects_.settled()) {
    const auto* leaf = leaf_of(&run.node);
    leaf ? examine_leaf(run, *leaf) : examine_node(run);
  }
  announce();
  // Until it reaches a leaf, a gradient may still be discarded, as by the `relu` in sqrt(relu(x)).
  if (suspects_.settled() || callback_error_) stop_if_asked();
}

void Finder::begin_backward(const Node& root) {
  const auto loss = bad_scalars_.find(root.sequence_nr());
  if (loss != bad_scalars_.end()) convict_for_loss(loss->second);
  suspects_.convict(suspects_.culprit());
  bad_scalars_.clear();
  arriving_.clear();
  behind_where_.clear();
}

/// Null if the gradients that the node was given are finite.
SuspectPtr Finder::arriving_suspect(const NodeRun& run) {
  for (std::size_t i = 0; i < run.inputs.size(); ++i) {
    const auto census = take_census(run.inputs[i]);
    if (census.clean()) continue;
    for (const Node* node : {&run.node, run.enclosing}) {
      if (const auto known = arriving_.find(node); known != arriving_.end()) return known->second;
    }
    auto finding = measure(run.inputs[i], census);
    finding.source = Source::backward;
    finding.output = static_cast<int>(i);
    add_note(finding, "it was in the gradient on arrival, from a hook or a sum of gradients");
    return suspects_.add(locate(std::move(finding), run.node, run.enclosing), Suspect::Kind::fault);
  }
  return nullptr;
}

void Finder::examine_leaf(const NodeRun& run, const at::Tensor& leaf) {
  locator_.restart();
  const bool expected = arriving_.contains(&run.node);
  auto suspect = arriving_suspect(run);
  if (!suspect) {
    const auto census = take_census(leaf.grad());
    if (census.clean()) return;
    auto finding = measure(leaf.grad(), census);
    finding.source = Source::backward;
    add_note(finding, "it came from adding to the gradient that was there");
    suspect = suspects_.add(std::move(finding), Suspect::Kind::fault);
  }
  const auto* held = locator_.source_of(leaf);
  auto& finding = suspect->finding;
  if (!expected) {
    const auto owner = held ? held->owners.front() : 0;
    finding = locate(std::move(finding), "", {locator_.modules()[owner].path, true});
    finding.node = "AccumulateGrad";
  }
  if (held) add_note(finding, "it reached the gradient of `" + held->name + "`");
  suspects_.convict(suspect);
}

void Finder::examine_node(const NodeRun& run) {
  constexpr int longest_branch = 3;
  const auto behind = behind_where_.extract(&run.node);
  const int distance = behind ? behind.mapped() + 1 : 0;
  const bool in_branch =
      behind ? distance < longest_branch : run.node.name().starts_with("WhereBackward");
  SuspectPtr suspect;
  for (std::size_t i = 0; i < run.outputs.size(); ++i) {
    const Node* next = run.node.next_edge(i).function.get();
    if (!next) continue;
    if (in_branch) behind_where_[next] = distance;
    const auto census = take_census(run.outputs[i]);
    if (census.clean()) continue;
    if (!suspect) suspect = arriving_suspect(run);
    if (!suspect) {
      auto finding = locate(measure(run.outputs[i], census), run.node, run.enclosing);
      finding.source = Source::backward;
      finding.output = static_cast<int>(i);
      if (behind && census.nans > 0) {
        add_note(finding, "it feeds aten::where, whose unused branch is still differentiated");
      }
      suspect = suspects_.add(std::move(finding), Suspect::Kind::fault);
    }
    suspects_.blame(suspect);
    arriving_.try_emplace(next, suspect);
  }
  const auto arrived = arriving_.extract(&run.node);
  if (arrived && !suspect) suspects_.acquit(arrived.mapped());
}

void Finder::announce() {
  const auto culprit = suspects_.culprit();
  if (!culprit || std::exchange(culprit->announced, true) || !options_.on_finding) return;
  try {
    options_.on_finding(culprit->finding);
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
  if (!options_.stop || !suspects_.culprit()) return;
  suspects_.convict(suspects_.culprit());
  throw AnomalyError(*finding());
}

std::optional<Finding> Finder::finding() {
  const std::lock_guard lock(mutex_);
  const auto culprit = suspects_.culprit();
  if (!culprit) return std::nullopt;
  heard_ = true;
  return culprit->finding;
}

std::optional<Finding> Finder::unheard() {
  const std::lock_guard lock(mutex_);
  return options_.stop && !heard_ ? finding() : std::nullopt;
}

}  // namespace spikeguard::probes
