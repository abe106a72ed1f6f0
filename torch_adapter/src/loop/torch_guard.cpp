#include "spikeguard/torch_guard.hpp"

#include <unordered_set>

#include <torch/nn/module.h>

#include "loop/torch_batch.hpp"

namespace spikeguard {
namespace {

// A loop of `TorchGuard::batches`, as the engine sees it.
class LoopCursor final : public detail::Cursor {
 public:
  LoopCursor(GuardedModel& model, detail::BatchCursor& loader) : model_(model), loader_(loader) {}

  // A stock loader shuffles with the generator that dropout uses. So its epoch is begun with the
  // state that it first had, and training goes on with the present one.
  void follow() override {
    if (loader_.placed_after_loads == model_.loads) return;
    const Position& position = model_.engine.position();
    const RandomState now =
        model_.loaded_random ? *model_.loaded_random : model_.generators.state();
    if (position.batch_in_epoch == 0) model_.epoch_random = now;
    model_.generators.restore(model_.epoch_random);
    if (!loader_.place(position.epoch, position.batch_in_epoch)) throw data_ends_early(position);
    if (position.batch_in_epoch > 0 &&
        detail::are_other_samples(model_.first_items, loader_.first_items)) {
      throw InputError(
          "the loader begins this epoch with other samples than when the state was saved, so "
          "reading up to the place would repeat some and lose others. Make its order depend on "
          "the epoch that epochs() gives, or give it seek(epoch, items)");
    }
    model_.first_items = loader_.first_items;
    model_.generators.restore(now);
    loader_.placed_after_loads = model_.loads;
  }

  Drawn draw() override {
    const bool has_data = loader_.draw();
    model_.first_items = loader_.first_items;
    model_.loaded_random.reset();
    return has_data ? Drawn::batch : Drawn::nothing;
  }

 private:
  GuardedModel& model_;
  detail::BatchCursor& loader_;
};

std::vector<at::Tensor> without_repeats(std::vector<at::Tensor> tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors, [&](const at::Tensor& tensor) {
    return !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

}  // namespace

std::uint32_t detail::checksum_of_some(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_meta()) return 0;
  constexpr std::int64_t most_values = 256;
  const at::Tensor flat = tensor.reshape(-1);
  return checksum(
      text_in(as_bytes(flat.slice(0, 0, flat.numel(), 1 + (flat.numel() / most_values))).cpu()));
}

ExtraState ExtraState::of(ModuleRef module) {
  return {.tensors = [module] {
    NamedTensors named = named_buffers(*module.module);
    for (const auto& item : module.module->named_parameters()) named.emplace_back(item.pair());
    return named;
  }};
}

ExtraState ExtraState::of(at::Tensor tensor) {
  return {.tensors = [kept = std::move(tensor)] { return NamedTensors{{"value", kept}}; }};
}

TorchGuard::TorchGuard(ModuleRef model, Optimizers optimizers, Communicator& communicator,
                       GuardOptions options, TorchOptions torch_options)
    : impl_(std::make_unique<GuardedModel>(model, std::move(optimizers), communicator,
                                           std::move(options), std::move(torch_options))) {
  impl_->start();
}

TorchGuard::~TorchGuard() = default;

bool detail::Epochs::next(bool first) {
  if (model_->run.next_epoch(first)) {
    epoch_ = model_->engine.position().epoch;
    if (epoch_ < count_) return true;
  }
  model_->run.finish_epochs();
  return false;
}

bool detail::draw_batch(GuardedModel& model, BatchCursor& cursor, bool first) {
  if (first) {
    // An earlier loop was left in the middle of this batch, which is now drawn again.
    model.run.discard_batch();
    model.run.begin_loop();
    DataOrder shown;
    if (cursor.batch_size > 0)
      shown.global_batch_size = cursor.batch_size * model.communicator.size();
    model.run.note_data_order(shown);
    model.items_are_numbers = cursor.items_are_numbers;
    cursor.placed_after_loads.reset();
  } else if (model.run.batch_is_open()) {
    model.engine.fail("the batch was drawn, but got no step() or check()");
  }
  LoopCursor loop(model, cursor);
  return model.run.next_batch(loop);
}

Verdict TorchGuard::step(const at::Tensor& loss) {
  if (impl_->needs_closure()) {
    throw InputError("LBFGS runs a batch several times, so give step() a function that runs it");
  }
  if (loss.defined()) observe(loss);
  return impl_->run.step();
}

Verdict TorchGuard::step(const std::function<at::Tensor()>& forward_backward) {
  return impl_->run.step(impl_->pass_of([&](DetectAnomaly* /*probe*/) {
    if (const at::Tensor loss = forward_backward(); loss.defined()) observe(loss);
  }));
}

Verdict TorchGuard::run_items(std::vector<detail::MicroBatchInHand> items, detail::BatchKind kind,
                              const std::function<at::Tensor(const std::any&)>& loss_of) {
  TorchBatch batch(*impl_, std::move(items), std::move(kind),
                   [&](const std::any& item, DetectAnomaly* /*probe*/) { return loss_of(item); });
  return impl_->run.step(batch);
}

void TorchGuard::observe(const at::Tensor& loss, double weight) {
  impl_->observe("loss", loss, weight);
}

void TorchGuard::observe(std::string_view signal, const at::Tensor& value, double weight) {
  impl_->observe(signal, value, weight);
}

Verdict TorchGuard::drop(std::string_view reason) { return impl_->run.drop(reason); }

void TorchGuard::announce_change() { impl_->engine.announce_change(); }

Verdict TorchGuard::check(std::optional<LossScale> loss_scale) { return impl_->check(loss_scale); }

void TorchGuard::apply(const Verdict& verdict) { impl_->run.apply(verdict); }

bool TorchGuard::begin_batch() {
  impl_->loaded_random.reset();
  return impl_->run.begin_batch();
}

bool TorchGuard::checkpoint_due() const { return impl_->run.checkpoint_due(); }

bool TorchGuard::save_checkpoint() { return impl_->run.save_checkpoint(); }

const Position& TorchGuard::position() const { return impl_->engine.position(); }

bool TorchGuard::stopped() const { return impl_->run.stopped(); }

std::optional<RecoverySummary> TorchGuard::recovery() const { return impl_->run.recovery(); }

Guard& TorchGuard::engine() { return impl_->engine; }

void average_gradients(const std::vector<at::Tensor>& parameters, Communicator& communicator) {
  Averaging(communicator).average(without_repeats(parameters));
}

double clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm) {
  TensorScanner scanner;
  const std::vector<at::Tensor> gradients = gradients_of(parameters);
  const double norm = scanner.scan(gradients).norm;
  if (const double factor = detail::clip_factor(norm, max_norm); factor != 1) {
    scanner.scale(gradients, factor);
  }
  return norm;
}

}  // namespace spikeguard
