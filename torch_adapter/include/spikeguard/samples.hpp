#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

// How TorchGuard and the trainer take a user's batch apart. Nothing here is for direct use.
namespace spikeguard::detail {

using Places = std::span<const std::int64_t>;

template <class Item>
concept HasDataAndTarget = requires(Item& item) { &item.data, &item.target; };
/// What a stock loader gives without the transform Stack.
template <class Item>
concept ListOfExamples = requires(Item& item) { item.push_back(item[0]); } &&
                         HasDataAndTarget<typename Item::value_type>;

/// Visits the tensors in examples, pairs, tuples, vectors and maps.
template <class Item, class Visit>
void for_each_tensor(Item& item, const Visit& visit) {
  if constexpr (std::is_same_v<Item, at::Tensor>) {
    if (item.defined()) visit(item);
  } else if constexpr (HasDataAndTarget<Item>) {
    for_each_tensor(item.data, visit);
    for_each_tensor(item.target, visit);
  } else if constexpr (requires { std::tuple_size<Item>::value; }) {
    std::apply([&](auto&... fields) { (for_each_tensor(fields, visit), ...); }, item);
  } else if constexpr (requires { item.clear(), &*item.begin(); }) {
    for (auto& field : item) for_each_tensor(field, visit);
  }
}

/// The rows of its first tensor; 0 if it has none.
template <class Item>
std::int64_t count_samples(Item item) {
  if constexpr (ListOfExamples<Item>) return std::ssize(item);
  std::int64_t count = 0;
  for_each_tensor(item, [&](const at::Tensor& each) {
    if (count == 0 && each.dim() > 0) count = each.size(0);
  });
  if constexpr (requires { std::ssize(item); } && !std::is_same_v<Item, at::Tensor>) {
    if (count == 0) return std::ssize(item);
  }
  return count;
}

at::Tensor select_rows(const at::Tensor& tensor, Places places);
[[noreturn]] void refuse_batch_without_rows();

/// A tensor with another number of rows than the first is passed on whole.
struct SelectRows {
  template <class Item>
  Item operator()(const Item& item, Places places) const {
    Item part = item;
    if constexpr (ListOfExamples<Item>) {
      part.clear();
      for (const std::int64_t place : places) part.push_back(item.at(place));
    } else {
      const std::int64_t count = count_samples(item);
      bool has_rows = false;
      for_each_tensor(part, [&](at::Tensor& each) {
        if (each.dim() == 0 || each.size(0) != count) return;
        each = select_rows(each, places);
        has_rows = true;
      });
      if (!has_rows) refuse_batch_without_rows();
    }
    return part;
  }
};

/// Those that `with_indices` or a loader of the user's has put beside the data.
template <class Item>
std::vector<std::int64_t> indices_in([[maybe_unused]] const Item& item) {
  if constexpr (requires { item.indices.begin(); })
    return {item.indices.begin(), item.indices.end()};
  return {};
}

/// What can be done with the micro-batches of one type.
struct BatchKind {
  std::function<std::int64_t(const std::any&)> count;
  std::function<std::any(const std::any&, Places)> select;
  /// With memory of its own, since a loader may write the next batch into the same.
  std::function<std::any(const std::any&)> copy;
  /// The samples need not be rows then, so any number of losses is accepted.
  bool user_selects = false;
};

/// `select` must outlive the result.
template <class Item, class Select>
BatchKind batch_kind(const Select& select) {
  const auto open = [](const std::any& item) -> const Item& {
    return std::any_cast<const Item&>(item);
  };
  return {
      .count = [=](const std::any& item) { return count_samples(open(item)); },
      .select = [=, &select](const std::any& item,
                             Places places) { return std::any(Item(select(open(item), places))); },
      .copy =
          [=](const std::any& item) {
            Item copy = open(item);
            for_each_tensor(copy, [](at::Tensor& each) {
              each = each.detach().clone().requires_grad_(each.requires_grad());
            });
            return std::any(std::move(copy));
          },
      .user_selects = !std::is_same_v<Select, SelectRows>};
}

struct MicroBatchInHand {
  std::any item;
  std::vector<std::int64_t> indices;
};

}  // namespace spikeguard::detail
