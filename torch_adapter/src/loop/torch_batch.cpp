#include "loop/torch_batch.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>

namespace spikeguard {
namespace {

detail::Losses numbers_of(const at::Tensor& losses) {
  if (!losses.defined()) return {};
  const at::Tensor values = losses.detach().to(at::kCPU, at::kDouble).contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

}  // namespace

at::Tensor detail::select_rows(const at::Tensor& tensor, Places places) {
  return tensor.index_select(
      0, at::tensor(at::IntArrayRef(places.data(), places.size())).to(tensor.device()));
}

void detail::refuse_batch_without_rows() {
  throw InputError("a batch that holds no tensors with rows needs the argument select");
}

void require_losses(const at::Tensor& losses, std::int64_t count) {
  const std::int64_t elements = losses.defined() ? losses.numel() : 0;
  if (elements == 1 ||
      (elements > 1 && elements == losses.size(0) && (count == 0 || count == elements)))
    return;
  throw InputError(
      c10::str("the loss function must return one value, or one for each ",
               count == 0 ? "sample" : c10::str("of the batch's ", count, " samples"),
               ", but returned ", losses.defined() ? type_and_shape(losses) : "an undefined tensor",
               "; if the samples are not the rows of the batch's first tensor, give select"));
}

at::Tensor mean_loss(const at::Tensor& losses) {
  return losses.defined() && losses.numel() > 1 ? losses.mean() : losses;
}

void TorchBatch::keep(detail::Held as, std::size_t micro_batch) {
  model_.kept_batches[as] = kind_.copy(items_.at(micro_batch).item);
}

Loss TorchBatch::run_forward(const detail::Part& part, DetectAnomaly* probe) {
  const std::any& whole = part.held == detail::Held::in_hand ? items_.at(part.micro_batch).item
                                                             : model_.kept_batches.at(part.held);
  Loss loss = part.places.empty() ? forward_(whole, probe)
                                  : forward_(kind_.select(whole, part.places), probe);
  if (loss.weight == 0) return loss;
  const std::int64_t rows = kind_.user_selects ? 0 : kind_.count(whole);
  require_losses(loss.value, part.places.empty() ? rows : std::ssize(part.places));
  return loss;
}

void TorchBatch::train_on(const detail::Part& part, DetectAnomaly* probe) {
  const Loss loss = run_forward(part, probe);
  const at::Tensor mean = mean_loss(loss.value);
  losses_.push_back(loss.weight == 0 ? at::Tensor() : loss.value.detach());
  // The copy has ended when the mean has come back, so reading these takes no second wait.
  if (loss.weight != 0 && loss.value.is_cuda() && model_.engine.options().recover) {
    losses_.back() = losses_.back().to(at::kCPU, /*non_blocking=*/true);
  }
  if (loss.weight != 0) {
    at::Tensor scaled = items_.size() == 1 ? mean : mean.div(static_cast<double>(items_.size()));
    (part.factor == 1 ? scaled : scaled.mul(part.factor)).backward();
  }
  const double weight = part.factor == 0 ? 0 : loss.weight.value_or(part.factor);
  model_.observe("loss", mean, weight);
  if (loss.announces_change) model_.engine.announce_change();
  for (const auto& [name, value] : loss.signals) model_.observe(name, value, weight);
}

std::string TorchBatch::train(std::span<const detail::Part> parts, bool probed) {
  losses_.clear();
  const TrainingPass pass = [&](DetectAnomaly* probe) {
    for (const detail::Part& part : parts) train_on(part, probe);
  };
  const TrainingPass wrapped = [&](DetectAnomaly* probe) { around_training(pass, probe); };
  return model_.pass_of(around_training ? wrapped : pass)(probed);
}

std::vector<detail::Losses> TorchBatch::trained_losses() {
  std::vector<detail::Losses> all;
  all.reserve(losses_.size());
  for (const at::Tensor& losses : losses_) all.push_back(numbers_of(losses));
  return all;
}

// A function that takes derivatives itself, as a gradient penalty does, fails without a graph.
Loss TorchBatch::run_without_gradients(const detail::Part& part) {
  if (model_.loss_needs_autograd) return run_forward(part, nullptr);
  const RandomState random = model_.generators.state();
  try {
    const at::NoGradGuard no_grad;
    return run_forward(part, nullptr);
  } catch (const c10::Error&) {
    model_.generators.restore(random);
  }
  Loss loss = run_forward(part, nullptr);
  model_.loss_needs_autograd = true;
  return loss;
}

std::optional<detail::Losses> TorchBatch::evaluate(const detail::Part& part) {
  try {
    const Loss loss = run_without_gradients(part);
    return loss.weight == 0 ? detail::Losses() : numbers_of(loss.value);
  } catch (const std::exception&) {
    if (part.places.empty()) throw;
    return std::nullopt;
  }
}

}  // namespace spikeguard
