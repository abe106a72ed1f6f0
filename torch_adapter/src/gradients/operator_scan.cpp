#include "gradients/operator_scan.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "scan/element.hpp"

namespace spikeguard {
namespace {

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

}  // namespace

void OperatorScan::clear() { answers_.clear(); }

void OperatorScan::add_tensor(std::size_t index, const at::Tensor& tensor) {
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

void OperatorScan::add_scalar(std::size_t index, const at::Tensor& scalar) {
  answers_.push_back({index, widened(scalar).reshape({1})});
}

void OperatorScan::finish(std::span<double> norms, std::span<std::int64_t> non_finite,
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

void OperatorScan::zero_non_finite(const at::Tensor& tensor) {
  for_each_slice(each_element_once(tensor),
                 [](const at::Tensor& slice) { slice.copy_(widened(slice).nan_to_num(0, 0, 0)); });
}

void OperatorScan::scale(const at::Tensor& tensor, double factor) {
  for_each_slice(each_element_once(tensor), [factor](const at::Tensor& slice) {
    const at::Tensor values = widened(slice);
    if (scanning::fits_float(factor) || values.scalar_type() == at::kDouble) {
      slice.copy_(values.mul_(factor));
    } else {
      const double root = std::sqrt(std::abs(factor));
      slice.copy_(values.mul_(root).mul_(std::copysign(root, factor)));
    }
  });
}

}  // namespace spikeguard
