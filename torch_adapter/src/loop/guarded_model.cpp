#include "loop/guarded_model.hpp"

#include <cmath>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include "loop/model_state.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

// Multiplies the learning rates for one step, and puts the exact values back.
class ScaledRates {
 public:
  ScaledRates(const Optimizers& optimizers, double scale) {
    if (scale == 1) return;
    for (torch::optim::Optimizer* optimizer : optimizers.list) {
      for (auto& group : optimizer->param_groups()) {
        rates_.emplace_back(&group.options(), group.options().get_lr());
        group.options().set_lr(rates_.back().second * scale);
      }
    }
  }
  ScaledRates(const ScaledRates&) = delete;
  ScaledRates& operator=(const ScaledRates&) = delete;
  ~ScaledRates() {
    for (const auto& [options, rate] : rates_) options->set_lr(rate);
  }

 private:
  std::vector<std::pair<torch::optim::OptimizerOptions*, double>> rates_;
};

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

GuardedModel::GuardedModel(ModuleRef given_model, Optimizers given_optimizers,
                           Communicator& given_communicator, GuardOptions guard_options,
                           TorchOptions given_options)
    : model(*given_model.module),
      optimizers(std::move(given_optimizers)),
      communicator(given_communicator),
      options(std::move(given_options)),
      engine(communicator, std::move(guard_options)),
      checkpoints(engine, communicator, options.checkpoint_every, options.keep_checkpoints),
      generators(named_parameters(model, optimizers)),
      gradients_(model, optimizers, communicator, options.placement) {
  gradients_.refresh();
  for (const auto& [name, buffer] : named_buffers(model)) {
    drawn_buffers_.emplace_back(buffer, at::Tensor());
  }
  remember_buffers();
}

void GuardedModel::or_fail_together(const std::function<void()>& work) {
  std::string failure;
  try {
    work();
    return;
  } catch (const RankFailure&) {
    throw;
  } catch (const std::exception& error) {
    failure = message_of(error);
  }
  engine.fail(failure);
}

void GuardedModel::remember_buffers() {
  const at::NoGradGuard no_grad;
  for (auto& [buffer, copy] : drawn_buffers_) {
    // BatchNorm's kernels leave the version counter alone, so no copy can be spared.
    if (copy.defined() && copy.sizes() == buffer.sizes()) {
      copy.copy_(buffer);
    } else {
      copy = buffer.clone();
    }
  }
}

bool GuardedModel::begin_batch() {
  begins_batches_ = true;
  loaded_random.reset();
  if (engine.is_excluded(engine.position().batch)) {
    stop_requested = engine.pass_over().stop == Stop::requested;
    return false;
  }
  remember_buffers();
  drawn_random_ = generators.state();
  batch_open = true;
  return true;
}

void GuardedModel::observe(std::string_view signal, const at::Tensor& value, double weight) {
  if (weight == 0) {
    observations_.push_back({std::string(signal), 0});
    observed_values_.push_back(at::zeros({}));
    return;
  }
  if (!value.defined() || value.numel() != 1) {
    throw InputError(c10::str(printable(signal), " must have one element, but is ",
                              value.defined() ? type_and_shape(value) : "undefined"));
  }
  observations_.push_back({std::string(signal), weight});
  // A copy, since a caller may go on to divide the loss in place.
  observed_values_.push_back(value.detach().clone());
}

void GuardedModel::hand_over_observations(double loss_scale) {
  if (!(loss_scale > 0) || !std::isfinite(loss_scale)) {
    throw InputError(
        c10::str("the loss scale is ", loss_scale, ", but must be finite and above 0"));
  }
  if (checkpoints.due()) {
    throw InputError(
        "checkpoint_every needs a loop over batches(), or save_checkpoint() when checkpoint_due()");
  }
  gradients_.refresh();
  if (loss_scale != 1) gradients_.scale_all(1 / loss_scale);
  const auto values = gradients_.fetch(observed_values_, engine.options().enabled);
  for (std::size_t i = 0; i < values.size(); ++i) {
    engine.observe(observations_[i].signal, values[i], observations_[i].weight);
  }
  observations_.clear();
  observed_values_.clear();
}

void GuardedModel::undo_pass() {
  observations_.clear();
  observed_values_.clear();
  gradients_.clear();
  if (begins_batches_ && !batch_open) return;
  for (const auto& [buffer, copy] : drawn_buffers_) overwrite(buffer, copy);
  if (batch_open) generators.restore(drawn_random_);
}

void GuardedModel::discard_batch() {
  undo_pass();
  batch_open = false;
}

void GuardedModel::refuse(const Verdict& verdict) {
  discard_batch();
  if (on_refusal) on_refusal(verdict);
  if (verdict.rollback) load(checkpoints.roll_back(*verdict.rollback));
}

Verdict GuardedModel::judge(Attempt attempt, double loss_scale) {
  attempt.gradients = &gradients_;
  Verdict verdict;
  try {
    or_fail_together([&] { hand_over_observations(loss_scale); });
    verdict = engine.check(attempt);
  } catch (const TrainingSpikeException& raised) {
    stop_requested = raised.verdict().stop == Stop::requested;
    refuse(raised.verdict());
    throw;
  } catch (...) {
    discard_batch();
    throw;
  }
  stop_requested = verdict.stop == Stop::requested;
  if (verdict.retry) {
    undo_pass();
  } else if (verdict.applied) {
    batch_open = false;
    loaded_random.reset();
    if (!begins_batches_) remember_buffers();
  } else {
    refuse(verdict);
  }
  return verdict;
}

Verdict GuardedModel::check(std::optional<LossScale> loss_scale) {
  return judge({.scaler_can_back_off = loss_scale && loss_scale->can_back_off},
               loss_scale ? loss_scale->scale : 1);
}

Verdict GuardedModel::run_and_check(const Pass& pass, bool may_retry) {
  const auto run = [&](const std::function<void()>& work) {
    try {
      or_fail_together(work);
    } catch (...) {
      discard_batch();
      throw;
    }
  };
  // The second attempt must meet the same dropout masks, also in a loop without `begin_batch`.
  const RandomState before = generators.state();
  run([&] { pass(nullptr); });
  Verdict verdict = judge({.can_retry = may_retry}, 1);
  if (!verdict.retry) return verdict;

  Attempt second;
  run([&] {
    generators.restore(before);
    DetectAnomaly probe(model, {.stop = false});
    pass(&probe);
    if (const auto finding = probe.finding()) second.origin = describe(*finding);
  });
  return judge(std::move(second), 1);
}

void GuardedModel::apply(const Verdict& verdict) {
  if (!verdict.applied) return;
  {
    const ScaledRates rates(optimizers, verdict.lr_scale);
    for (torch::optim::Optimizer* optimizer : optimizers.list) optimizer->step();
  }
  for (torch::optim::LRScheduler* scheduler : options.schedulers) scheduler->step();
  gradients_.clear();
}

}  // namespace spikeguard
