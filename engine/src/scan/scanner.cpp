#include <string>
#include <vector>

#include "scan/list_scan.hpp"
#include "spikeguard/detail/training_state.hpp"
#include "spikeguard/errors.hpp"
#include "spikeguard/scan.hpp"

namespace spikeguard {

struct Scanner::Impl : scanning::ListScan {};

Scanner::Scanner() : impl_(std::make_unique<Impl>()) {}
Scanner::Scanner(Scanner&& other) noexcept = default;
Scanner& Scanner::operator=(Scanner&& other) noexcept = default;
Scanner::~Scanner() = default;

bool Scanner::has_cuda() { return scanning::CudaScan::available(); }

void Scanner::set_threads(int threads) { impl_->set_threads(threads); }

ScanResult Scanner::scan(std::span<const TensorView> tensors, std::span<const TensorView> scalars) {
  for (std::size_t i = 0; i < scalars.size(); ++i) {
    if (scalars[i].size != 1 || scalars[i].data == nullptr) {
      throw InputError("scalar " + std::to_string(i) + " must have exactly one element");
    }
  }
  impl_->start(tensors, scalars);
  impl_->finish();

  const scanning::DefaultFloatMode mode;
  ScanResult result;
  scanning::SquareSum total{};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    total += impl_->sums[i];
    if (total.non_finite > 0 && !result.first_non_finite) result.first_non_finite = i;
  }
  result.norm = total.norm();
  result.non_finite = total.non_finite;
  return result;
}

std::span<const double> Scanner::norms() const { return impl_->norms; }
std::span<const double> Scanner::scalars() const { return impl_->values; }

void Scanner::zero_non_finite(std::span<const TensorView> tensors) {
  impl_->sort(tensors);
  if (!impl_->on_cuda.empty()) impl_->cuda().zero_non_finite({tensors, impl_->on_cuda});
  impl_->cpu.zero_non_finite({tensors, impl_->on_cpu});
}

void Scanner::scale(std::span<const TensorView> tensors, double factor) {
  impl_->sort(tensors);
  if (!impl_->on_cuda.empty()) impl_->cuda().scale({tensors, impl_->on_cuda}, factor);
  impl_->cpu.scale({tensors, impl_->on_cpu}, factor);
}

bool detail::copy_and_scan(std::span<const TensorView> from, std::span<const TensorView> to,
                           int threads) {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < from.size(); ++i) {
    const bool fits = i < to.size() && to[i].size == from[i].size && to[i].type == from[i].type;
    if (!fits || from[i].cuda_device || to[i].cuda_device) {
      throw InputError("tensor " + std::to_string(i) + " has no copy of its size in host memory");
    }
    if (from[i].size > 0) indices.push_back(i);
  }
  scanning::CpuScan cpu;
  cpu.set_threads(threads);
  return cpu.copy({from, indices}, to);
}

}  // namespace spikeguard
