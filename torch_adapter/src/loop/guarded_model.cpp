#include "loop/guarded_model.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>
#include <tuple>
#include <unordered_map>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include "loop/non_finite_state.hpp"
#include "spikeguard/detail/step_scan.hpp"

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

// Averaging between different models would fail in the transfer, or worse, succeed.
void require_same_parameters(Communicator& communicator, const std::string& lines) {
  std::istringstream reference(communicator.broadcast(lines));
  detail::on_every_rank(communicator, [&] {
    std::istringstream own(lines);
    while (own || reference) {
      std::string mine;
      std::string theirs;
      std::getline(own, mine);
      std::getline(reference, theirs);
      if (mine == theirs) continue;
      throw InputError(c10::str("the model has ", mine.empty() ? "nothing" : mine,
                                " where that of rank 0 has ", theirs.empty() ? "nothing" : theirs));
    }
  });
}

bool is_lbfgs(const torch::optim::Optimizer* optimizer) {
  return dynamic_cast<const torch::optim::LBFGS*>(optimizer) != nullptr;
}

}  // namespace

InputError data_ends_early(const Position& position) {
  return InputError(c10::str("the data of epoch ", position.epoch, " ends before its batch ",
                             position.batch_in_epoch, ", where the run is to go on"));
}

GuardedModel::GuardedModel(ModuleRef given_model, Optimizers given_optimizers,
                           Communicator& given_communicator, GuardOptions guard_options,
                           TorchOptions given_options, detail::RunSettings settings)
    : model(*given_model.module),
      optimizers(std::move(given_optimizers)),
      communicator(given_communicator),
      options(std::move(given_options)),
      run(communicator, *this, std::move(guard_options),
          {.checkpoint_every = options.checkpoint_every,
           .keep_checkpoints = options.keep_checkpoints,
           .store = options.store,
           .snapshot_every = options.snapshot_every,
           .snapshot_memory = options.snapshot_memory,
           .counts_steps = settings.counts_steps,
           .tensorboard = settings.tensorboard,
           .log_ranks = settings.log_ranks}),
      engine(run.guard()),
      generators(named_parameters(model, optimizers)),
      gradients_(model, optimizers, communicator, options.placement,
                 [this] { return run.take_claim(detail::Claim::has_same_gradients); }) {
  gradients_.refresh();
  for (const auto& [name, buffer] : named_buffers(model))
    buffers_.emplace_back(buffer, at::Tensor());
  buffers_aside_ = buffers_;
}

void GuardedModel::start() {
  std::size_t outside = 0;
  detail::on_every_rank(communicator, [&] {
    for (const auto& [name, extra] : options.extra_state) {
      if (extra.save && extra.load) continue;
      if (!extra.save && !extra.load && extra.tensors) continue;
      throw InputError(
          c10::str("extra_state ", printable(name), " needs save and load, or tensors"));
    }
    for (const auto& [name, parameter] : known_parameters(*this)) {
      given_requires_grad[name] = parameter.requires_grad();
      outside += name.starts_with(outside_the_model) ? 1 : 0;
    }
  });
  for (const auto* optimizer : optimizers.list)
    given_groups.push_back(optimizer->param_groups().size());
  run.start();
  if (outside == 0 ||
      (options.checkpoint_every == 0 && options.snapshot_every == 0 && !engine.options().recover))
    return;
  run.tell(c10::str("the optimizer holds ", outside,
                    " parameters that the model does not. They are saved, but the buffers of their "
                    "module only if you give it in extra_state"));
}

void GuardedModel::share_weights() {
  std::vector<at::Tensor> common;
  std::string shapes;
  for (const auto& [name, parameter] : named_parameters(model, optimizers)) {
    if (gradients_.placement_of(name) == Placement::sharded) continue;
    common.push_back(parameter);
    shapes += printable(name) + " as " + type_and_shape(parameter) + "\n";
  }
  require_same_parameters(communicator, shapes);
  broadcast_values(common, communicator);
}

// An exception's text, without the stack trace that LibTorch adds.
std::optional<std::string> GuardedModel::failure_text(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

void GuardedModel::observe(std::string_view signal, const at::Tensor& value, double weight) {
  if (weight == 0) {
    observations_.push_back({.signal = std::string(signal), .weight = 0});
    observed_values_.push_back(at::zeros({}));
    return;
  }
  if (!value.defined() || value.numel() != 1) {
    throw InputError(c10::str(printable(signal), " must have one element, but is ",
                              value.defined() ? type_and_shape(value) : "undefined"));
  }
  observations_.push_back({.signal = std::string(signal), .weight = weight});
  if (signal == "loss") refills_.note_loss(value);
  // A copy, since a caller may go on to divide the loss in place.
  observed_values_.push_back(value.detach().clone());
}

std::vector<detail::Observation> GuardedModel::take_observations() {
  const double loss_scale = loss_scale_ ? loss_scale_->scale : 1;
  if (!(loss_scale > 0) || !std::isfinite(loss_scale)) {
    throw InputError(
        c10::str("the loss scale is ", loss_scale, ", but must be finite and above 0"));
  }
  if (run.checkpoint_due() && !is_stepping_) {
    throw InputError(
        "checkpoint_every needs a loop over batches(), or save_checkpoint() when checkpoint_due()");
  }
  if (run.snapshot_due() && !is_stepping_) {
    throw InputError("snapshot_every needs a loop over batches(), or the option recover");
  }
  training_state.copier.hold_back_devices();
  gradients_.refresh();
  refills_.before_verdict(gradients_.any_gradient());
  if (loss_scale != 1) gradients_.scale_all(1 / loss_scale);
  const auto values = gradients_.fetch(
      observed_values_, detail::reads_gradients(engine.options(), scaler_can_back_off()));
  const auto slow_device = gradients_.scanner().slow_device();
  if (slow_device && !std::exchange(has_told_of_slow_path_, true)) {
    run.tell(detail::describe_slow_path(c10::DeviceTypeName(*slow_device, true)));
  }
  for (std::size_t i = 0; i < values.size(); ++i) observations_[i].value = values[i];
  observed_values_.clear();
  loaded_random.reset();
  return std::exchange(observations_, {});
}

bool GuardedModel::has_same_gradients() {
  gradients_.refresh();
  return gradients_.are_as_before();
}

Verdict GuardedModel::check(std::optional<LossScale> loss_scale) {
  loss_scale_ = loss_scale;
  const auto forget = c10::make_scope_exit([&] { loss_scale_.reset(); });
  Verdict verdict = run.check();
  if (verdict.applied && needs_closure() && !is_sharded()) require_equal_weights();
  return verdict;
}

// LibTorch has no hook on a step, so the guard cannot average what the caller's closure computes.
void GuardedModel::require_equal_weights() {
  if (communicator.size() == 1) return;
  std::vector<at::Tensor> weights;
  for (auto& [name, weight] : named_parameters(model, optimizers)) weights.push_back(weight);
  const std::string norm = c10::str(std::hexfloat, TensorScanner().scan(weights).norm);
  if (std::ranges::count(communicator.all_gather(norm), norm) == communicator.size()) return;
  clear_gradients();
  throw InputError(
      "the ranks' weights have parted, since LBFGS ran a closure whose loss and gradients were not "
      "averaged; give that function to the guard's step() instead");
}

detail::Pass GuardedModel::pass_of(std::function<void(DetectAnomaly*)> forward_backward) {
  return [this, work = std::move(forward_backward)](bool probed) -> std::string {
    if (!probed) {
      work(nullptr);
      return {};
    }
    DetectAnomaly probe(model, {.stop = false});
    work(&probe);
    const auto finding = probe.finding();
    return finding ? describe(*finding) : "";
  };
}

void GuardedModel::drop_observations() {
  observations_.clear();
  observed_values_.clear();
}

void GuardedModel::clear_gradients() {
  refills_.before_dropping(gradients_.any_gradient());
  for (torch::optim::Optimizer* optimizer : optimizers.list) {
    optimizer->zero_grad(!options.gradients_in_place);
  }
}

void GuardedModel::copy_values(Copies& buffers) {
  const at::NoGradGuard no_grad;
  // One kernel copies all of a type and device.
  std::map<std::tuple<at::ScalarType, at::DeviceType, at::DeviceIndex>,
           std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>>
      kinds;
  for (auto& [buffer, copy] : buffers) {
    // BatchNorm's kernels leave the version counter alone, so no copy can be spared.
    if (!copy.defined() || copy.sizes() != buffer.sizes() || buffer.layout() != at::kStrided) {
      copy = buffer.clone();
      continue;
    }
    auto& [copies, originals] =
        kinds[{buffer.scalar_type(), buffer.device().type(), buffer.device().index()}];
    copies.push_back(copy);
    originals.push_back(buffer);
  }
  for (const auto& [kind, lists] : kinds) at::_foreach_copy_(lists.first, lists.second);
}

void GuardedModel::restore_values(const Copies& buffers) {
  for (const auto& [buffer, copy] : buffers) overwrite(buffer, copy);
}

void GuardedModel::remember_generators(detail::Moment moment) {
  random_[moment] = generators.state();
}

void GuardedModel::restore_generators(detail::Moment moment) {
  generators.restore(random_[moment]);
}

bool GuardedModel::may_have_drawn_data() {
  const auto is_same = [](const auto& one, const auto& other) {
    return one.second.equal(other.second);
  };
  return items_are_numbers &&
         !std::ranges::equal(generators.state(), random_[detail::Moment::batch_drawn], is_same);
}

void GuardedModel::on_refusal(const Verdict& verdict) {
  if (keep_evidence) keep_evidence(verdict);
}

std::vector<detail::NonFiniteTensor> GuardedModel::non_finite_tensors(detail::Scanned scanned) {
  NamedTensors named = named_buffers(model);
  if (scanned == detail::Scanned::buffers) return non_finite_buffers(named, state_scanner_);
  if (scanned == detail::Scanned::remembered) {
    std::unordered_map<const void*, at::Tensor> copies;
    for (const auto& [buffer, copy] : buffers_) copies[buffer.unsafeGetTensorImpl()] = copy;
    for (auto& [name, buffer] : named) {
      const auto found = copies.find(buffer.unsafeGetTensorImpl());
      if (found != copies.end()) buffer = found->second;
    }
  }
  return find_non_finite(model, optimizers, named, state_scanner_);
}

bool GuardedModel::needs_closure() const { return std::ranges::any_of(optimizers.list, is_lbfgs); }

std::optional<double> GuardedModel::learning_rate() {
  for (const torch::optim::Optimizer* optimizer : optimizers.list) {
    if (!optimizer->param_groups().empty()) return rate_of(optimizer->param_groups()[0].options());
  }
  return std::nullopt;
}

double GuardedModel::highest_rate() {
  double highest = 0;
  for (const torch::optim::Optimizer* optimizer : optimizers.list) {
    for (const auto& group : optimizer->param_groups()) {
      highest = std::max(highest, rate_of(group.options()).value_or(0));
    }
  }
  return highest;
}

std::vector<detail::WeightSize> GuardedModel::weight_sizes() {
  const auto optimized = optimized_parameters(optimizers);
  std::vector<detail::WeightSize> sizes;
  std::vector<at::Tensor> weights;
  for (const auto& [name, weight] : named_parameters(model, optimizers)) {
    if (!weight.requires_grad() || !optimized.contains(weight.unsafeGetTensorImpl())) continue;
    sizes.push_back({name, weight.numel()});
    weights.push_back(weight.detach());
  }
  state_scanner_.scan(weights);
  for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i].norm = state_scanner_.norms()[i];
  return sizes;
}

void GuardedModel::step(double lr_scale, const std::function<double()>& evaluate) {
  is_stepping_ = true;
  const auto done = c10::make_scope_exit([&] { is_stepping_ = false; });
  {
    const ScaledRates rates(optimizers, lr_scale);
    for (torch::optim::Optimizer* optimizer : optimizers.list) {
      if (is_lbfgs(optimizer) && evaluate) {
        optimizer->step([&] { return at::scalar_tensor(evaluate(), at::kDouble); });
      } else {
        optimizer->step();
      }
    }
  }
  step_schedulers();
}

void GuardedModel::step_schedulers() {
  for (torch::optim::LRScheduler* scheduler : options.schedulers) scheduler->step();
}

bool GuardedModel::is_sharded() const {
  return std::ranges::any_of(named_parameters(model, optimizers), [&](const auto& each) {
    return gradients_.placement_of(each.first) == Placement::sharded;
  });
}

}  // namespace spikeguard
