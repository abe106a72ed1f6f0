#include "gradients/tensor_scanner.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

enum class Access { read, write };

std::optional<ScalarType> kernel_type(const at::Tensor& tensor) {
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kFloat:
      return ScalarType::fp32;
    case at::kDouble:
      return ScalarType::fp64;
    case at::kHalf:
      return ScalarType::fp16;
    case at::kBFloat16:
      return ScalarType::bf16;
    default:
      return std::nullopt;
  }
}

// A template, because older versions of LibTorch lack `native_handle`. There, only the default
// stream can be named.
template <class Stream>
std::optional<void*> cuda_handle(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    return stream.id() == 0 ? std::optional<void*>(nullptr) : std::nullopt;
  }
}

bool is_in_plain_memory(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor._is_zerotensor() &&
         !tensor.is_neg() && !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
         tensor.is_non_overlapping_and_dense();
}

// The order of the elements does not matter to a kernel, so any dense layout will do.
std::optional<TensorView> kernel_view(const at::Tensor& tensor, Access access) {
  const std::optional<ScalarType> type = kernel_type(tensor);
  if (!type || !is_in_plain_memory(tensor)) return std::nullopt;
  TensorView view{.size = static_cast<std::size_t>(tensor.numel()) * (tensor.is_complex() ? 2 : 1),
                  .type = *type};
  if (tensor.is_cuda() && Scanner::has_cuda()) {
    const std::optional<void*> stream =
        cuda_handle(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(tensor.device()));
    if (!stream) return std::nullopt;
    view.cuda_device = static_cast<int>(tensor.get_device());
    view.stream = *stream;
  } else if (!tensor.is_cpu()) {
    return std::nullopt;
  }
  if (access == Access::read) {
    view.data = const_cast<void*>(tensor.const_data_ptr());
  } else {
    view.data = tensor.mutable_data_ptr();
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
  return view;
}

// A strided real tensor with the non-zero elements. To write, it shares the tensor's memory.
at::Tensor stored_values(const at::Tensor& tensor, Access access) {
  at::Tensor values = tensor.detach();
  if (tensor.is_sparse()) {
    // Entries with one index are one element: their sum.
    if (access == Access::write && !tensor.is_coalesced()) tensor.copy_(tensor.coalesce());
    values = tensor.coalesce()._values();
  } else if (tensor.layout() != at::kStrided) {
    values = values.values();
  }
  if (!values.is_complex()) return values;
  return at::view_as_real(values.is_conj() ? values.conj() : values);
}

const void* identity(const at::Tensor& tensor) {
  if (tensor.has_storage()) return tensor.storage().unsafeGetStorageImpl();
  return tensor.unsafeGetTensorImpl();
}

// For two tensors of one identity.
bool is_tied(const at::Tensor& a, const at::Tensor& b) {
  return a.is_same(b) || (a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
                          a.strides() == b.strides());
}

template <class Visitor>
void for_each_slice(const at::Tensor& tensor, Visitor visit) {
  constexpr std::int64_t most_elements = 1 << 22;  // A float still counts these exactly.
  if (tensor.numel() <= most_elements) return visit(tensor);
  const auto sizes = tensor.sizes();
  for (const at::Tensor& half : tensor.chunk(2, std::ranges::max_element(sizes) - sizes.begin())) {
    for_each_slice(half, visit);
  }
}

at::Tensor widened(const at::Tensor& tensor) {
  const bool fits_float = tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
  return tensor.to(fits_float || tensor.is_mps() ? at::kFloat : at::kDouble);
}

// An expanded tensor shows one element in many places, and torch refuses to write to it.
at::Tensor each_element_once(at::Tensor tensor) {
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

/// The scan in ordinary torch operations, for strided real tensors that no kernel can take. It
/// works on a slice at a time, so its temporaries stay small, and needs no doubles on the device.
class OperatorScan {
 public:
  void clear() { answers_.clear(); }

  /// This and `add_scalar` queue work on the tensor's device, and do not wait for it.
  void add_tensor(std::size_t index, const at::Tensor& tensor) {
    for_each_slice(tensor, [&](const at::Tensor& slice) {
      const at::Tensor values = widened(slice);
      const at::Tensor bad = values.isfinite().logical_not_();
      const at::Tensor magnitudes = values.abs().masked_fill_(bad, 0).flatten();
      const at::Tensor peak = magnitudes.max();
      // Not `norm`, which adds in one long row and loses digits; `sum` adds in a tree.
      const at::Tensor squares = magnitudes.div_(peak.masked_fill(peak.eq(0), 1)).square_().sum();
      answers_.push_back({index, at::stack({peak, squares, bad.sum(values.scalar_type())})});
    });
  }

  void add_scalar(std::size_t index, const at::Tensor& scalar) {
    answers_.push_back({index, widened(scalar).reshape({1})});
  }

  /// Waits once for each device. Stores each norm, count and value under the index it came with;
  /// the norms and counts must be 0 before.
  void finish(std::span<double> norms, std::span<std::int64_t> non_finite,
              std::span<double> scalars) {
    while (!answers_.empty()) {
      const auto here = [device = answers_.front().numbers.device()](const Answer& answer) {
        return answer.numbers.device() == device;
      };
      std::vector<at::Tensor> parts;
      for (const Answer& answer : answers_) {
        if (here(answer)) parts.push_back(answer.numbers);
      }
      const at::Tensor fetched = at::cat(parts).cpu().to(at::kDouble);
      const double* next = fetched.const_data_ptr<double>();
      for (const Answer& answer : answers_) {
        if (!here(answer)) continue;
        if (answer.numbers.numel() == 1) {
          scalars[answer.index] = next[0];
        } else {
          norms[answer.index] = std::hypot(norms[answer.index], next[0] * std::sqrt(next[1]));
          non_finite[answer.index] += static_cast<std::int64_t>(next[2]);
        }
        next += answer.numbers.numel();
      }
      std::erase_if(answers_, here);
    }
  }

  static void zero_non_finite(const at::Tensor& tensor) {
    for_each_slice(each_element_once(tensor), [](const at::Tensor& slice) {
      slice.copy_(widened(slice).nan_to_num(0, 0, 0));
    });
  }

  static void scale(const at::Tensor& tensor, double factor) {
    // The factor that clips a norm of 1e40 would lose its precision as a float.
    const double size = std::abs(factor);
    const bool fits_float = size == 0 || (size >= 0x1p-126 && size <= 0x1p127);
    for_each_slice(each_element_once(tensor), [&](const at::Tensor& slice) {
      const at::Tensor values = widened(slice);
      if (fits_float || values.scalar_type() == at::kDouble) {
        slice.copy_(values.mul_(factor));
      } else {
        const double root = std::sqrt(size);
        slice.copy_(values.mul_(root).mul_(std::copysign(root, factor)));
      }
    });
  }

 private:
  struct Answer {
    std::size_t index = 0;
    /// A scalar's value; or a slice's peak, sum of squares in units of it, and bad elements.
    at::Tensor numbers;
  };
  std::vector<Answer> answers_;
};

}  // namespace

struct TensorScanner::Impl {
  /// Fills `views`, index for index, and calls `fall_back` for what no kernel can take.
  template <class Fallback>
  void sort(std::span<const at::Tensor> tensors, Access access, Fallback fall_back) {
    scanner.set_threads(at::in_parallel_region() ? 1 : at::get_num_threads());
    views.assign(tensors.size(), {});
    ties.clear();
    temporaries.clear();
    std::unordered_map<const void*, std::vector<std::size_t>> seen;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      if (!tensor.defined() || tensor.numel() == 0) continue;
      if (lend(tensor, access, views[i])) continue;  // The engine finds ties among views itself.

      std::vector<std::size_t>& earlier = seen[identity(tensor)];
      const auto original = std::ranges::find_if(
          earlier, [&](std::size_t other) { return is_tied(tensors[other], tensor); });
      if (original != earlier.end()) {
        ties.emplace_back(i, *original);
        continue;
      }
      earlier.push_back(i);
      const at::Tensor& values = temporaries.emplace_back(stored_values(tensor, access));
      if (values.numel() > 0 && !lend(values, access, views[i])) fall_back(i, values);
    }
  }

  void sort_scalars(std::span<const at::Tensor> tensors) {
    scalar_views.assign(tensors.size(), {.data = &placeholder, .size = 1});
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& scalar = tensors[i];
      if (!scalar.defined() || scalar.numel() != 1 || scalar.is_complex()) {
        throw InputError("a loss or signal must be a tensor with one real element, not " +
                         (scalar.defined() ? c10::str(scalar.toString(), scalar.sizes())
                                           : std::string("an undefined one")));
      }
      if (lend(scalar, Access::read, scalar_views[i])) continue;
      // A count on a GPU is converted there, and so comes back with everything else.
      const bool converts =
          scalar.is_cuda() &&
          lend(temporaries.emplace_back(scalar.to(at::kDouble)), Access::read, scalar_views[i]);
      if (!converts) operators.add_scalar(i, scalar);
    }
  }

  bool lend(const at::Tensor& tensor, Access access, TensorView& place) const {
    const std::optional<TensorView> view = use_kernels ? kernel_view(tensor, access) : std::nullopt;
    if (view) place = *view;
    return view.has_value();
  }

  void add_operator_results(ScanResult& result) {
    non_finite.assign(views.size(), 0);
    operators.finish(norms, non_finite, scalars);
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (views[i].size > 0) continue;
      result.norm = std::hypot(result.norm, norms[i]);
      result.non_finite += non_finite[i];
      if (non_finite[i] > 0)
        result.first_non_finite = std::min(i, result.first_non_finite.value_or(i));
    }
    for (const auto& [repeat, original] : ties) norms[repeat] = norms[original];
  }

  bool use_kernels = true;
  std::optional<c10::DeviceType> slow_device;
  Scanner scanner;
  OperatorScan operators;
  std::vector<TensorView> views;
  std::vector<TensorView> scalar_views;
  /// What the engine reads in place of a scalar that goes through torch operations.
  float placeholder = 0;
  /// Keeps the memory behind views alive.
  std::vector<at::Tensor> temporaries;
  std::vector<std::pair<std::size_t, std::size_t>> ties;
  std::vector<std::int64_t> non_finite;
  std::vector<double> norms;
  std::vector<double> scalars;
};

TensorScanner::TensorScanner(bool use_kernels) : impl_(std::make_unique<Impl>()) {
  impl_->use_kernels = use_kernels;
}

TensorScanner::~TensorScanner() = default;

ScanResult TensorScanner::scan(std::span<const at::Tensor> tensors,
                               std::span<const at::Tensor> scalars) {
  const c10::NoGradGuard no_grad;
  Impl& impl = *impl_;
  impl.operators.clear();
  impl.sort(tensors, Access::read, [&](std::size_t index, const at::Tensor& values) {
    impl.operators.add_tensor(index, values);
    if (!values.is_cpu()) impl.slow_device = values.device().type();
  });
  impl.sort_scalars(scalars);

  ScanResult result = impl.scanner.scan(impl.views, impl.scalar_views);
  impl.norms.assign(impl.scanner.norms().begin(), impl.scanner.norms().end());
  impl.scalars.assign(impl.scanner.scalars().begin(), impl.scanner.scalars().end());
  impl.add_operator_results(result);
  impl.temporaries.clear();
  return result;
}

std::span<const double> TensorScanner::norms() const { return impl_->norms; }
std::span<const double> TensorScanner::scalars() const { return impl_->scalars; }
std::optional<c10::DeviceType> TensorScanner::slow_device() const { return impl_->slow_device; }

void TensorScanner::zero_non_finite(std::span<const at::Tensor> tensors) {
  const c10::NoGradGuard no_grad;
  impl_->sort(tensors, Access::write,
              [](std::size_t, const at::Tensor& values) { OperatorScan::zero_non_finite(values); });
  impl_->scanner.zero_non_finite(impl_->views);
  impl_->temporaries.clear();
}

void TensorScanner::scale(std::span<const at::Tensor> tensors, double factor) {
  const c10::NoGradGuard no_grad;
  impl_->sort(tensors, Access::write, [factor](std::size_t, const at::Tensor& values) {
    OperatorScan::scale(values, factor);
  });
  impl_->scanner.scale(impl_->views, factor);
  impl_->temporaries.clear();
}

}  // namespace spikeguard
