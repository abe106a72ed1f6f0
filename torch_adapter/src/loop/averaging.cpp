#include "loop/averaging.hpp"

#include <algorithm>
#include <cstring>
#include <deque>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace spikeguard {
namespace {

// Large enough to hide a network's latency, and small beside a model.
constexpr std::int64_t bucket_elements = std::int64_t{1} << 22;

// Half precision would lose the small terms of a sum over many ranks.
at::ScalarType transfer_type(const at::Tensor& gradient) {
  return gradient.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

std::vector<double> held_gradients(std::span<const at::Tensor> parameters) {
  std::vector<double> held;
  held.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) held.push_back(parameter.grad().defined() ? 1 : 0);
  return held;
}

// A large gradient on a device goes in parts, so that its copies overlap its own transfer.
void add_in_parts(const at::Tensor& gradient, std::vector<at::Tensor>& parts) {
  if (gradient.is_cpu() || gradient.numel() <= bucket_elements) return parts.push_back(gradient);
  const std::int64_t row = gradient.numel() / gradient.size(0);
  for (at::Tensor& part : gradient.split(std::max<std::int64_t>(bucket_elements / row, 1))) {
    parts.push_back(std::move(part));
  }
}

// The gradients that any rank has, dense, real and defined on this one.
std::vector<at::Tensor> common_gradients(std::span<const at::Tensor> parameters,
                                         std::span<const double> holders) {
  std::vector<at::Tensor> gradients;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (holders[i] == 0 || parameters[i].numel() == 0) continue;
    at::Tensor& gradient = parameters[i].mutable_grad();
    if (!gradient.defined()) gradient = at::zeros_like(parameters[i]);
    if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
    add_in_parts(gradient.is_complex() ? at::view_as_real(gradient) : gradient, gradients);
  }
  return gradients;
}

}  // namespace

/// Some gradients of one type and device, on their way.
struct Averaging::Bucket {
  std::span<const at::Tensor> gradients;
  at::Tensor flat;
  /// Its parts, in the gradients' shapes. Empty if it is the one gradient's own memory.
  std::vector<at::Tensor> slots;
  /// What the communicator gets: `flat`, or a copy of it in pinned memory.
  at::Tensor sent;
  std::optional<c10::Event> is_ready;
};

bool Averaging::is_as_before(std::span<const at::Tensor> parameters) const {
  return held_gradients(parameters) == held_;
}

void Averaging::average(std::span<const at::Tensor> parameters, bool are_all_as_before) {
  if (communicator_.size() == 1) return;
  if (!are_all_as_before) {
    holders_ = held_ = held_gradients(parameters);
    communicator_.sum(holders_);
  }
  const at::NoGradGuard no_grad;
  const std::vector<at::Tensor> gradients = common_gradients(parameters, holders_);
  std::deque<Bucket> under_way;
  for (std::span rest(gradients); !rest.empty();) {
    std::size_t count = 1;
    std::int64_t size = rest[0].numel();
    for (; count < rest.size(); size += rest[count++].numel()) {
      if (size + rest[count].numel() > bucket_elements ||
          transfer_type(rest[count]) != transfer_type(rest[0]) ||
          rest[count].device() != rest[0].device()) {
        break;
      }
    }
    under_way.push_back(pack(rest.first(count), size));
    // A device copies the next bucket out, and the last one back, while the ranks add up this one.
    for (const std::size_t ahead = rest[0].is_cpu() ? 0 : 1; under_way.size() > ahead;) {
      sum_and_unpack(under_way.front());
      under_way.pop_front();
    }
    rest = rest.subspan(count);
  }
  for (const Bucket& last : under_way) sum_and_unpack(last);
}

Averaging::Bucket Averaging::pack(std::span<const at::Tensor> gradients, std::int64_t size) {
  const at::Tensor& first = gradients.front();
  const at::ScalarType type = transfer_type(first);
  Bucket bucket{.gradients = gradients};
  if (gradients.size() == 1 && first.is_contiguous() && first.scalar_type() == type) {
    bucket.flat = first.view(-1);
  } else {
    // A device's allocator keeps its memory by itself.
    at::Tensor fresh;
    at::Tensor& memory = first.is_cpu() ? host_memory_ : fresh;
    if (!memory.defined() || memory.numel() < size || memory.scalar_type() != type) {
      memory = at::empty({size}, first.options().dtype(type));
    }
    bucket.flat = memory.narrow(0, 0, size);
    std::int64_t offset = 0;
    for (const at::Tensor& gradient : gradients) {
      bucket.slots.push_back(memory.narrow(0, offset, gradient.numel()).view(gradient.sizes()));
      offset += gradient.numel();
    }
    at::_foreach_copy_(bucket.slots, {gradients.data(), gradients.size()});
  }
  // A copy from CUDA that does not block goes into pinned memory.
  const bool is_cuda = first.is_cuda();
  bucket.sent = goes_directly(bucket.flat) ? bucket.flat : bucket.flat.to(at::kCPU, is_cuda);
  if (is_cuda) {
    bucket.is_ready.emplace(at::kCUDA).record(
        c10::impl::VirtualGuardImpl(at::kCUDA).getStream(first.device()));
  }
  return bucket;
}

bool Averaging::goes_directly(const at::Tensor& flat) {
  if (!flat.is_cuda() || flat.scalar_type() != at::kFloat) return flat.is_cpu();
  if (!takes_cuda_memory_) takes_cuda_memory_ = communicator_.sum_cuda_floats({});
  return *takes_cuda_memory_;
}

void Averaging::sum_and_unpack(const Bucket& bucket) {
  if (bucket.is_ready) bucket.is_ready->synchronize();
  const at::Tensor& sent = bucket.sent;
  const auto size = static_cast<std::size_t>(sent.numel());
  if (sent.is_cuda()) {
    communicator_.sum_cuda_floats({sent.mutable_data_ptr<float>(), size});
  } else if (sent.scalar_type() == at::kDouble) {
    communicator_.sum({sent.mutable_data_ptr<double>(), size});
  } else {
    communicator_.sum_floats({sent.mutable_data_ptr<float>(), size});
  }
  if (!sent.is_same(bucket.flat)) bucket.flat.copy_(sent, bucket.flat.is_cuda());
  bucket.flat.div_(communicator_.size());
  if (bucket.slots.empty()) return;
  at::_foreach_copy_({bucket.gradients.data(), bucket.gradients.size()}, bucket.slots);
}

void broadcast_values(std::span<const at::Tensor> tensors, Communicator& communicator) {
  if (communicator.size() == 1) return;
  const at::NoGradGuard no_grad;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided || tensor.numel() == 0) continue;
    const at::Tensor on_host = tensor.detach().cpu().contiguous();
    const std::string_view own(static_cast<const char*>(on_host.const_data_ptr()),
                               on_host.nbytes());
    const std::string bytes =
        communicator.broadcast(std::string(communicator.rank() == 0 ? own : ""));
    if (bytes == own) continue;
    std::memcpy(on_host.mutable_data_ptr(), bytes.data(), own.size());
    tensor.copy_(on_host);
  }
}

}  // namespace spikeguard
