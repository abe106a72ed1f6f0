#include "spikeguard/torch_guard.hpp"

#include <unordered_set>

#include "guard/clip.hpp"
#include "loop/averaging.hpp"
#include "loop/guarded_model.hpp"

namespace spikeguard {
namespace {

std::vector<at::Tensor> without_repeats(std::vector<at::Tensor> tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors, [&](const at::Tensor& tensor) {
    return !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

}  // namespace

TorchGuard::TorchGuard(ModuleRef model, Optimizers optimizers, Communicator& communicator,
                       GuardOptions options, TorchOptions torch_options)
    : impl_(std::make_unique<GuardedModel>(model, std::move(optimizers), communicator,
                                           std::move(options), std::move(torch_options))) {
  impl_->start();
}

TorchGuard::~TorchGuard() = default;

Verdict TorchGuard::step(const at::Tensor& loss) {
  if (loss.defined()) observe(loss);
  Verdict verdict = check();
  apply(verdict);
  return verdict;
}

Verdict TorchGuard::step(const std::function<at::Tensor()>& forward_backward) {
  Verdict verdict = impl_->run_and_check([&](DetectAnomaly* /*probe*/) {
    if (const at::Tensor loss = forward_backward(); loss.defined()) observe(loss);
  });
  apply(verdict);
  return verdict;
}

void TorchGuard::observe(const at::Tensor& loss, double weight) {
  impl_->observe("loss", loss, weight);
}

void TorchGuard::observe(std::string_view signal, const at::Tensor& value, double weight) {
  impl_->observe(signal, value, weight);
}

Verdict TorchGuard::check(std::optional<LossScale> loss_scale) { return impl_->check(loss_scale); }

void TorchGuard::apply(const Verdict& verdict) { impl_->apply(verdict); }

bool TorchGuard::begin_batch() { return impl_->begin_batch(); }

bool TorchGuard::checkpoint_due() const { return impl_->checkpoints.due(); }

bool TorchGuard::save_checkpoint() { return impl_->save_checkpoint(); }

const Position& TorchGuard::position() const { return impl_->engine.position(); }

bool TorchGuard::stopped() const { return impl_->stop_requested; }

Guard& TorchGuard::engine() { return impl_->engine; }

void average_gradients(const std::vector<at::Tensor>& parameters, Communicator& communicator) {
  at::Tensor bucket;
  average_in_buckets(without_repeats(parameters), communicator, bucket);
}

double clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm) {
  TensorScanner scanner;
  const std::vector<at::Tensor> gradients = gradients_of(parameters);
  const double norm = scanner.scan(gradients).norm;
  if (const double factor = clip_factor(norm, max_norm); factor != 1) {
    scanner.scale(gradients, factor);
  }
  return norm;
}

}  // namespace spikeguard
