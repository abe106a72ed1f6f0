// LibTorch's C++ modules have no hooks, but the dispatcher and the autograd engine both announce
// their work through at::RecordFunction, whose thread-local callbacks follow a backward pass to
// the engine's threads.
#include "probes/tap.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <map>
#include <mutex>
#include <utility>

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

namespace spikeguard {
namespace probes {
namespace {

using Observers = std::vector<std::shared_ptr<Observer>>;
using torch::autograd::variable_list;

struct ThreadTaps {
  Observers observers;
  at::CallbackHandle callback = 0;
};

struct RunningNode;
thread_local ThreadTaps* thread_taps = nullptr;
thread_local RunningNode* running_node = nullptr;
thread_local bool operators_hidden = false;

/// A callback is a bare function, so on an engine thread it finds its observers by the thread that
/// made the node. The mutex also guards changes to each list of observers.
std::mutex taps_mutex;
std::map<std::uint64_t, ThreadTaps> taps_by_thread;

/// `name` is such as "aten::masked_fill_".
OperatorTraits traits_of(std::string_view name) {
  if (name.starts_with("aten::")) name.remove_prefix(6);
  const bool in_place = name.ends_with('_') && !name.ends_with("__");
  if (in_place) name.remove_suffix(1);
  const auto has = [name](std::string_view part) { return name.find(part) != name.npos; };
  const auto is = [name](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  const bool patches = is({"masked_fill", "masked_scatter", "index_fill", "index_put", "index_copy",
                           "scatter", "fill_diagonal"});
  return {
      .allocates = has("empty") || is({"resize", "resize_as", "set"}),
      .in_place = in_place,
      .overwrites = in_place && is({"copy", "fill", "zero", "normal", "uniform", "bernoulli"}),
      .patches = in_place && patches,
      .fills = patches || is({"full", "full_like", "new_full", "fill", "scalar_tensor", "where",
                              "pad", "constant_pad_nd", "threshold"}),
      .selects =
          patches || is({"where", "nan_to_num", "masked_select", "index", "index_select", "nansum",
                         "nanmean", "fmax", "fmin", "clamp", "clamp_max", "clip", "triu", "tril"}),
      .builds_masks =
          is({"log", "log2", "log10", "log1p", "to", "_to_copy", "type_as", "copy", "add", "sub"}),
      .normalizes = has("softmax") || has("attention") || has("cross_entropy") || is({"logsumexp"}),
      .absorbs_masks = (has("softmax") && !has("log")) || has("attention"),
      .multiplies_matrices = is({"linear", "matmul", "mm", "bmm", "addmm", "einsum"}),
      .embeds = name.starts_with("embedding"),
  };
}

void collect_tensors(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) collect_tensors(item, tensors);
  }
}

struct RunningOperator : at::ObserverContext {
  explicit RunningOperator(const at::RecordFunction& record) {
    call.name = record.name();
    call.traits = traits_of(call.name);
    call.writes_out = std::string_view(record.overload_name()).ends_with("out");
    call.grad_enabled = c10::GradMode::is_enabled();
    for (const auto& argument : record.inputs()) {
      collect_tensors(argument, call.inputs);
      if (!argument.isDouble()) continue;
      const double scalar = argument.toDouble();
      if (std::isnan(scalar)) ++call.scalars.nans;
      if (std::isinf(scalar)) ++(scalar > 0 ? call.scalars.positive : call.scalars.negative);
    }
    std::erase_if(call.inputs, [](const auto& tensor) { return !tensor.defined(); });
    operators_hidden = true;
  }
  ~RunningOperator() override { operators_hidden = false; }

  Call call;
};

struct NodeHook : torch::autograd::FunctionPostHook {
  NodeHook(Observers observers, torch::autograd::Node& node, torch::autograd::Node* enclosing)
      : observers(std::move(observers)), node(node), enclosing(enclosing) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    const Unobserved unobserved;
    for (const auto& observer : observers) observer->node_ran({node, inputs, outputs, enclosing});
    return outputs;
  }

  Observers observers;
  torch::autograd::Node& node;
  torch::autograd::Node* enclosing;
};

/// Lives as long as the record that the engine holds around a node and its hooks.
struct RunningNode : at::ObserverContext {
  RunningNode() : node(torch::autograd::get_current_node()), outer(running_node) {
    if (outer) {
      observers = outer->observers;
    } else {
      const std::lock_guard lock(taps_mutex);
      const auto maker = taps_by_thread.find(node->thread_id());
      const auto* taps = maker == taps_by_thread.end() ? thread_taps : &maker->second;
      if (taps) observers = taps->observers;
      std::erase_if(observers, [](const auto& observer) { return !observer->follows_backward(); });
    }
    if (!observers.empty()) {
      auto* enclosing = outer ? outer->node.get() : nullptr;
      hook = node->add_post_hook(std::make_unique<NodeHook>(observers, *node, enclosing));
    }
    running_node = this;
  }
  ~RunningNode() override {
    if (hook != 0) node->del_post_hook(hook);
    running_node = outer;
  }

  decltype(torch::autograd::get_current_node()) node;
  RunningNode* outer;
  Observers observers;
  std::uintptr_t hook = 0;
};

std::unique_ptr<at::ObserverContext> record_began(const at::RecordFunction& record) {
  if (const auto node = torch::autograd::get_current_node()) {
    if (running_node && running_node->node == node) return nullptr;
    return std::make_unique<RunningNode>();
  }
  // A record without an operator name is a label for the profiler.
  if (operators_hidden || !thread_taps || !record.operator_name()) return nullptr;
  auto running = std::make_unique<RunningOperator>(record);
  const Unobserved unobserved;
  for (const auto& observer : thread_taps->observers) observer->before(running->call);
  return running;
}

void record_ended(const at::RecordFunction& record, at::ObserverContext* context) {
  const auto* running = dynamic_cast<RunningOperator*>(context);
  if (!running || !thread_taps) return;
  std::vector<at::Tensor> outputs;
  for (const auto& output : record.outputs()) collect_tensors(output, outputs);
  const Unobserved unobserved;
  for (const auto& observer : thread_taps->observers) observer->after(running->call, outputs);
}

/// Zero where nobody listens. Operators inside the backward pass belong to their node.
std::uint64_t announce_scope(const torch::nn::Module* module, std::string_view label) {
  if (!thread_taps || running_node) return 0;
  thread_local std::uint64_t scopes = 0;
  ++scopes;
  for (const auto& observer : thread_taps->observers)
    observer->scope_entered(scopes, module, label);
  return scopes;
}

}  // namespace

Tap::Tap(std::shared_ptr<Observer> observer) : observer_(std::move(observer)) {
  const std::lock_guard lock(taps_mutex);
  if (!thread_taps) {
    thread_taps = &taps_by_thread[at::RecordFunction::currentThreadId()];
    thread_taps->callback =
        at::addThreadLocalCallback(at::RecordFunctionCallback(record_began, record_ended)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
  }
  thread_taps->observers.push_back(observer_);
}

Tap::~Tap() {
  const std::lock_guard lock(taps_mutex);
  std::erase(thread_taps->observers, observer_);
  if (!thread_taps->observers.empty()) return;
  at::removeCallback(thread_taps->callback);
  taps_by_thread.erase(at::RecordFunction::currentThreadId());
  thread_taps = nullptr;
}

Unobserved::Unobserved() : was_hidden_(std::exchange(operators_hidden, true)) {}
Unobserved::~Unobserved() { operators_hidden = was_hidden_; }

}  // namespace probes

NamedScope::NamedScope(const torch::nn::Module& module, std::string_view label)
    : id_(probes::announce_scope(&module, label)) {}

NamedScope::NamedScope(std::string_view label) : id_(probes::announce_scope(nullptr, label)) {}

NamedScope::~NamedScope() {
  if (id_ == 0 || !probes::thread_taps) return;
  for (const auto& observer : probes::thread_taps->observers) observer->scope_left(id_);
}

}  // namespace spikeguard
