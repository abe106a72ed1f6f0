#include "probes/values.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include <ATen/core/ivalue.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace spikeguard::probes {

at::Tensor floating_values(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta()) return {};
  if (!tensor.is_floating_point() && !tensor.is_complex()) return {};
  if (tensor.is_sparse()) return floating_values(tensor._values());
  if (tensor.is_sparse_csr() || tensor.is_nested()) return floating_values(tensor.values());
  if (tensor.numel() == 0) return {};
  if (tensor.is_mkldnn()) return tensor.to_dense();
  if (tensor.is_complex()) return tensor.abs();
  return tensor.element_size() == 1 ? tensor.to(at::kFloat) : tensor;
}

at::Tensor row_norms(const at::Tensor& values) {
  const auto type = values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  // Only CUDA's kernel widens as it reads, so elsewhere a large tensor goes in parts.
  constexpr std::int64_t most_widened = 1 << 18;
  const auto leading = values.sizes().slice(0, std::max<std::int64_t>(values.dim() - 1, 0));
  const auto longest = std::ranges::max_element(leading);
  if (type != values.scalar_type() && !values.is_cuda() && values.numel() > most_widened &&
      longest != leading.end() && *longest > 1) {
    const auto halves = values.chunk(2, longest - leading.begin());
    return at::cat({row_norms(halves[0]), row_norms(halves[1])}, longest - leading.begin());
  }
  return at::linalg_vector_norm(values, 2, at::IntArrayRef{-1}, false, type);
}

BadCounts count_bad_values(const at::Tensor& tensor) {
  const auto values = floating_values(tensor);
  if (!values.defined()) return {};
  const double sum = values.sum().item<double>();
  if (std::isfinite(sum)) return {};
  // An infinite sum rules out NaN and the other infinity. It may also be a mere overflow.
  const auto count = [](const at::Tensor& flags) {
    return flags.count_nonzero().item<std::int64_t>();
  };
  return {.nans = std::isnan(sum) ? count(values.isnan()) : 0,
          .positive = sum < 0 ? 0 : count(values.isposinf()),
          .negative = sum > 0 ? 0 : count(values.isneginf())};
}

Finding measure(const at::Tensor& tensor, const BadCounts& counts) {
  constexpr std::int64_t shown = 3;
  const auto values = floating_values(tensor);
  Finding finding{.shape = values.sizes().vec(),
                  .nans = counts.nans,
                  .infinities = counts.positive + counts.negative};
  if (values.dim() == 0) return finding;
  // Not `nonzero`, whose result is many times the size of a tensor that is all NaN.
  const auto flags = (counts.nans > 0 ? values.isnan() : values.isinf()).cpu().contiguous();
  const bool* const begin = flags.const_data_ptr<bool>();
  const bool* const end = begin + flags.numel();
  for (const bool* at = std::find(begin, end, true);
       at != end && std::ssize(finding.indices) < shown; at = std::find(at + 1, end, true)) {
    auto& index = finding.indices.emplace_back(finding.shape);
    std::int64_t rest = at - begin;
    for (auto extent = index.rbegin(); extent != index.rend(); ++extent) {
      const auto position = rest % *extent;
      rest /= *extent;
      *extent = position;
    }
  }
  return finding;
}

void for_each_tensor(const c10::IValue& value, const std::string& key,
                     const std::function<void(const at::Tensor&, const std::string&)>& visit) {
  const auto visit_items = [&](c10::ArrayRef<c10::IValue> items) {
    for (std::size_t i = 0; i < items.size(); ++i) {
      for_each_tensor(items[i], key + "[" + std::to_string(i) + "]", visit);
    }
  };
  if (value.isTensor()) {
    visit(value.toTensor(), key);
  } else if (value.isTuple()) {
    visit_items(value.toTupleRef().elements());
  } else if (value.isList()) {
    visit_items(value.toListRef());
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      std::ostringstream name;
      if (item.key().isString()) {
        name << key << (key.empty() ? "" : ".") << item.key().toStringRef();
      } else {
        name << key << '[' << item.key() << ']';
      }
      for_each_tensor(item.value(), name.str(), visit);
    }
  }
}

}  // namespace spikeguard::probes
