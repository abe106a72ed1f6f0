#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include <c10/util/intrusive_ptr.h>

#include "probes/tap.hpp"

namespace spikeguard::probes {

/// Attaches values to tensors or storages without keeping their memory. The weak reference keeps
/// a dead key's address from being used again.
template <class Key, class Value>
class WeakMap {
 public:
  void set(Key* key, Value value) {
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.first.expired(); });
      sweep_at_ = std::max(sweep_at_, 2 * entries_.size());
    }
    c10::weak_intrusive_ptr<Key> weak(c10::intrusive_ptr<Key>::reclaim_copy(key));
    entries_.insert_or_assign(key, std::pair(std::move(weak), std::move(value)));
  }

  const Value* find(const Key* key) const {
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? nullptr : &entry->second.second;
  }

  void erase(const Key* key) { entries_.erase(key); }

 private:
  std::unordered_map<const Key*, std::pair<c10::weak_intrusive_ptr<Key>, Value>> entries_;
  std::size_t sweep_at_ = 256;
};

/// Where in the model something ran. The fields mean what those of a Finding do.
struct Place {
  std::string module;
  bool exact = false;
  std::string after;
};

/// Works out which module an operator runs in, from the parameters among its inputs and from the
/// named scopes around it.
class Locator {
 public:
  struct Module {
    std::string path;
    bool is_embedding = false;
  };
  /// A parameter or a buffer. A tied one appears once, under its first name.
  struct Held {
    std::string name;
    at::Tensor tensor;
    bool is_buffer = false;
    std::vector<std::size_t> owners;
  };
  /// The module whose parameter an operator uses.
  struct Use {
    std::size_t module;
    const Held* parameter;
  };

  explicit Locator(const torch::nn::Module& model);

  /// The model itself comes first, with an empty path.
  std::span<const Module> modules() const { return modules_; }
  std::span<const Held> held() const { return held_; }
  std::optional<std::size_t> index_of(const torch::nn::Module* module) const;
  /// What this tensor is, or was computed from without any data (a view, a cast); else null.
  const Held* source_of(const at::Tensor& tensor) const;

  /// Call these two around each operator.
  std::optional<Use> enter(const Call& call);
  void leave(const Call& call, std::span<const at::Tensor> outputs);
  void enter_scope(std::uint64_t id, const torch::nn::Module* module, std::string_view label);
  void leave_scope(std::uint64_t id);
  /// A new forward pass begins.
  void restart();

  /// Of the operator that is running, or else of whatever runs now.
  Place place() const;

 private:
  struct Scope {
    std::uint64_t id;
    std::string name;
    std::string last_inside;
  };

  void add_module(const torch::nn::Module& module, const std::string& path);
  void hold(const at::Tensor& tensor, std::string name, bool is_buffer, std::size_t owner);
  std::optional<Use> find_use(const Call& call) const;

  std::vector<Module> modules_;
  std::vector<Held> held_;
  std::unordered_map<const torch::nn::Module*, std::size_t> module_indices_;
  WeakMap<c10::TensorImpl, std::size_t> sources_;
  std::vector<Scope> scopes_;
  std::optional<Use> running_;
  std::optional<std::size_t> last_module_;
  std::string last_name_;
};

/// Remembers which forward operator made each autograd node, by the nodes' sequence numbers.
class Timeline {
 public:
  struct Entry {
    std::uint64_t first_node;
    /// Empty for a node made between operators, as a custom Function's is.
    std::string op;
    Place place;
  };

  /// Nodes from `first_node` on belong here, until the next call.
  void mark(std::uint64_t first_node, std::string_view op, const Place& place);
  /// Null for a node that is older than what is remembered.
  const Entry* find(std::uint64_t node) const;

 private:
  std::deque<Entry> entries_;
};

}  // namespace spikeguard::probes
