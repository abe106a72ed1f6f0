#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>

#include <c10/util/intrusive_ptr.h>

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

}  // namespace spikeguard::probes
