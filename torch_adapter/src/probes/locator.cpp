#include "probes/locator.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>

namespace spikeguard::probes {
namespace {

std::string join_path(const std::string& path, std::string_view name) {
  return path + (path.empty() || name.empty() ? "" : ".") + std::string(name);
}

/// Keeps the owners that pass the test, unless none would be left.
template <class Test>
void narrow_owners(std::vector<std::size_t>& owners, Test test) {
  if (std::ranges::any_of(owners, test)) std::erase_if(owners, std::not_fn(test));
}

}  // namespace

Locator::Locator(const torch::nn::Module& model) {
  add_module(model, "");
  // `head->weight = embedding->weight` ties two weights without registering the second use.
  for (const auto& [module, index] : module_indices_) {
    const auto* linear = module->as<torch::nn::LinearImpl>();
    if (linear && source_of(linear->weight)) hold(linear->weight, "", false, index);
  }
}

void Locator::add_module(const torch::nn::Module& module, const std::string& path) {
  const auto index = modules_.size();
  if (!module_indices_.try_emplace(&module, index).second) return;
  modules_.push_back({path, module.name().starts_with("torch::nn::Embedding")});
  for (const auto& item : module.named_parameters(false)) {
    hold(item.value(), join_path(path, item.key()), false, index);
  }
  for (const auto& item : module.named_buffers(false)) {
    hold(item.value(), join_path(path, item.key()), true, index);
  }
  for (const auto& child : module.named_children()) {
    add_module(*child.value(), join_path(path, child.key()));
  }
}

void Locator::hold(const at::Tensor& tensor, std::string name, bool is_buffer, std::size_t owner) {
  if (!tensor.defined()) return;
  if (const auto* known = sources_.find(tensor.unsafeGetTensorImpl())) {
    auto& owners = held_[*known].owners;
    const auto at = std::ranges::lower_bound(owners, owner);
    if (at == owners.end() || *at != owner) owners.insert(at, owner);
    return;
  }
  sources_.set(tensor.unsafeGetTensorImpl(), held_.size());
  held_.push_back({std::move(name), tensor, is_buffer, {owner}});
}

std::optional<std::size_t> Locator::index_of(const torch::nn::Module* module) const {
  const auto found = module_indices_.find(module);
  return found == module_indices_.end() ? std::nullopt : std::optional(found->second);
}

const Locator::Held* Locator::source_of(const at::Tensor& tensor) const {
  const auto* index = sources_.find(tensor.unsafeGetTensorImpl());
  return index ? &held_[*index] : nullptr;
}

std::optional<Locator::Use> Locator::find_use(const Call& call) const {
  // From the last argument back, since an earlier one can be another module's parameter as data.
  // Buffers say nothing: a table or a mask is often handed down from the top.
  const Held* parameter = nullptr;
  std::vector<std::size_t> owners;
  for (const auto& input : std::views::reverse(call.inputs)) {
    const auto* held = source_of(input);
    if (!held || held->is_buffer) continue;
    if (!parameter) owners = (parameter = held)->owners;
    narrow_owners(owners, [&](auto owner) { return std::ranges::count(held->owners, owner) > 0; });
  }
  if (!parameter) return std::nullopt;
  narrow_owners(owners,
                [&](auto owner) { return modules_[owner].is_embedding == call.traits.embeds; });
  narrow_owners(owners, [&](auto owner) { return last_module_ < owner; });
  // A product with an embedding's table is a tied output layer that has no module of its own.
  if (modules_[owners.front()].is_embedding && call.traits.multiplies_matrices) return std::nullopt;
  return Use{owners.front(), parameter};
}

std::optional<Locator::Use> Locator::enter(const Call& call) { return running_ = find_use(call); }

void Locator::leave(const Call& call, std::span<const at::Tensor> outputs) {
  const Held* source = call.inputs.empty() ? nullptr : source_of(call.inputs.front());
  for (const auto& input : call.inputs) {
    const auto* held = source_of(input);
    if (source && (!held || held->owners != source->owners)) source = nullptr;
  }
  for (const auto& output : outputs) {
    const auto* held = output.defined() ? source_of(output) : nullptr;
    if (!output.defined() || (held && held->tensor.is_same(output))) continue;
    // A scalar made from parameters is a penalty, and what it is added to runs elsewhere.
    if (source && output.dim() > 0) {
      sources_.set(output.unsafeGetTensorImpl(), source - held_.data());
    } else if (held) {
      sources_.erase(output.unsafeGetTensorImpl());
    }
  }
  // Preparing a weight, by a cast or a transpose, is not yet running its module.
  if (running_ && !source) {
    last_module_ = running_->module;
    last_name_ = last_module_ == 0 ? running_->parameter->name : modules_[running_->module].path;
    if (!scopes_.empty()) scopes_.back().last_inside = last_name_;
  }
  running_.reset();
}

void Locator::enter_scope(std::uint64_t id, const torch::nn::Module* module,
                          std::string_view label) {
  std::string name = scopes_.empty() ? "" : scopes_.back().name;
  if (const auto index = index_of(module)) {
    name = modules_[*index].path;
  } else if (module) {
    name = join_path(name, module->name());
  }
  scopes_.push_back({id, join_path(name, label), ""});
}

void Locator::leave_scope(std::uint64_t id) {
  const auto scope = std::ranges::find(scopes_, id, &Scope::id);
  if (scope == scopes_.end()) return;
  if (!scope->name.empty()) last_name_ = scope->name;
  scopes_.erase(scope);
  if (!scopes_.empty()) scopes_.back().last_inside = last_name_;
}

void Locator::restart() {
  last_module_.reset();
  last_name_.clear();
}

Place Locator::place() const {
  if (running_) return {modules_[running_->module].path, true, ""};
  if (scopes_.empty()) return {last_name_, false, ""};
  const auto& scope = scopes_.back();
  return {scope.name, true, scope.last_inside == scope.name ? "" : scope.last_inside};
}

void Timeline::mark(std::uint64_t first_node, std::string_view op, const Place& place) {
  // Far more than any one graph has, yet a scope that lasts a whole run stays bounded.
  constexpr std::size_t capacity = 1 << 18;
  if (!entries_.empty() && entries_.back().first_node == first_node) entries_.pop_back();
  if (entries_.size() == capacity) entries_.pop_front();
  entries_.push_back({first_node, std::string(op), place});
}

const Timeline::Entry* Timeline::find(std::uint64_t node) const {
  const auto later = std::ranges::upper_bound(entries_, node, {}, &Entry::first_node);
  return later == entries_.begin() ? nullptr : &*std::prev(later);
}

}  // namespace spikeguard::probes
