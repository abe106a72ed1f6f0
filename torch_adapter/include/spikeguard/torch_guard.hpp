#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "spikeguard/checkpoint_store.hpp"
#include "spikeguard/guard.hpp"
#include "spikeguard/loaders.hpp"
#include "spikeguard/samples.hpp"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace spikeguard {

/// A module, given as itself, as its holder or as a pointer.
struct ModuleRef {
  ModuleRef(torch::nn::Module& given) : module(&given) {}
  template <class Holder>
    requires std::convertible_to<decltype(*std::declval<Holder&>()), torch::nn::Module&>
  ModuleRef(Holder& holder) : module(&*holder) {}

  torch::nn::Module* module;
};

/// One optimizer, or several as `{&first, &second}`.
struct Optimizers {
  Optimizers(torch::optim::Optimizer& one) : list{&one} {}
  Optimizers(std::initializer_list<torch::optim::Optimizer*> several) : list(several) {}

  std::vector<torch::optim::Optimizer*> list;
};

/// Something of yours that each rank saves and rolls back with the model: as bytes, as tensors, or
/// as both. `load` comes first, and the tensors are then restored in place.
struct ExtraState {
  /// A module's parameters and buffers, such as those of a weight average or a loss head.
  static ExtraState of(ModuleRef module);
  static ExtraState of(at::Tensor tensor);

  std::function<std::string()> save;
  std::function<void(std::string_view)> load;
  std::function<std::vector<std::pair<std::string, at::Tensor>>()> tensors = {};
};

struct TorchOptions {
  /// Steps between checkpoints; 0 for none but those that you or a stop ask for.
  std::int64_t checkpoint_every = 0;
  /// How many of the newest are kept, beside those that a rollback may need.
  int keep_checkpoints = 3;
  /// Stepped after each applied update. Checkpoints hold their step counts and the rates.
  std::vector<torch::optim::LRScheduler*> schedulers;
  /// How a parameter's gradient is spread over the ranks, by its name. Unset: all are `local`.
  std::function<Placement(const std::string&)> placement;
  std::map<std::string, ExtraState> extra_state;
  /// Steps between restore points in each rank's memory; 0 for none.
  std::int64_t snapshot_every = 0;
  /// The most bytes that those may take on this rank. Unset: half of its share of what is free.
  std::optional<std::uint64_t> snapshot_memory = {};
  /// A checkpoint system of your own, in place of the run's folder.
  CheckpointStore* store = nullptr;
  /// Fill the gradients with zeros instead of dropping them, as a captured CUDA graph needs.
  bool gradients_in_place = false;
};

/// The factor by which you multiplied the loss before `backward`.
struct LossScale {
  double scale = 1;
  /// Whether you will lower it after `Verdict::overflow`. If not, an overflow is an event.
  bool can_back_off = true;
};

/// The guard for a LibTorch training loop.
///
///     for (auto& batch : guard.batches(loader)) {
///       auto loss = model->forward(batch);
///       loss.backward();
///       guard.step(loss);
///     }
///
/// The guard averages the gradients over the ranks, clips them and zeroes them; do none of that
/// yourself. It guards the optimizers' parameters, and logs each batch in `options.directory`. Not
/// thread-safe. All that it is given must outlive it, and the model must be on its device already.
class TorchGuard {
 public:
  /// Collective. Resumes from the newest usable checkpoint in `options.directory`; without one,
  /// all ranks take rank 0's weights. Throws InputError on every rank for bad options or files.
  TorchGuard(ModuleRef model, Optimizers optimizers, Communicator& communicator,
             GuardOptions options = {}, TorchOptions torch_options = {});
  TorchGuard(const TorchGuard&) = delete;
  TorchGuard& operator=(const TorchGuard&) = delete;
  /// Collective. Ranks that are still training throw RankFailure, naming this one.
  ~TorchGuard();

  /// The epoch numbers below `count` that are still to do. It follows resumes and rollbacks, and
  /// ends after a requested stop. Leaving `batches` early inside it ends that epoch. At its end it
  /// leaves a checkpoint, where they are on, and throws TrainingSpikeException if that is refused.
  detail::Epochs epochs(std::int64_t count) { return {*impl_, count}; }

  /// Collective. The rest of this epoch's batches, without the excluded ones, from any range or
  /// pointer to one. Each must get one `run`, `step` or `check`. Checkpoints are saved between
  /// them.
  ///
  /// To resume or roll back, the loader is begun again and read up to the place, unless it has
  /// `seek(epoch, items)`, which is then called before each `begin`.
  template <class Loader>
  detail::Batches<Loader, false> batches(Loader&& loader) {
    return {*impl_, std::forward<Loader>(loader), 1};
  }
  /// The same, as vectors of `accumulation` micro-batches. An epoch's last may be shorter.
  template <class Loader>
  detail::Batches<Loader, true> batches(Loader&& loader, int accumulation) {
    if (accumulation < 1) throw InputError("accumulation must be at least 1");
    return {*impl_, std::forward<Loader>(loader), accumulation};
  }

  /// Collective. One batch: `loss_of(batch)` runs forward, and the guard runs backward and steps.
  /// It returns the mean loss, or one loss for each sample. If it throws on one rank, all throw
  /// RankFailure.
  ///
  /// Under `recover` it is also called with the same batch again, with part of it, with an earlier
  /// one and under older weights, so it should change nothing. `select(batch, places)` gives a
  /// batch of just those samples, where they are not the rows of its tensors.
  template <class LossOf, class Batch, class Select = detail::SelectRows>
  Verdict run(const LossOf& loss_of, const Batch& batch, const Select& select = {}) {
    return run_accumulated(loss_of, std::span(&batch, 1), select);
  }
  /// The same for the micro-batches of one batch, which `loss_of` gets in turn.
  template <class LossOf, class MicroBatches, class Select = detail::SelectRows>
  Verdict run_accumulated(const LossOf& loss_of, const MicroBatches& batch,
                          const Select& select = {}) {
    using Item = std::remove_cvref_t<decltype(*std::begin(batch))>;
    std::vector<detail::MicroBatchInHand> items;
    items.reserve(std::size(batch));
    for (const Item& item : batch) items.push_back({item, detail::indices_in(item)});
    return run_items(std::move(items), detail::batch_kind<Item>(select), [&](const std::any& item) {
      return at::Tensor(loss_of(std::any_cast<const Item&>(item)));
    });
  }

  /// Collective. `observe`, `check` and `apply` in one. An undefined loss is not observed.
  Verdict step(const at::Tensor& loss = {});
  /// The same for a function that runs the forward and backward pass and returns the loss. After a
  /// NaN or infinity all ranks call it once more, to find where that began. If it throws on one
  /// rank, all throw RankFailure. LBFGS calls it as often as it needs, with the results averaged.
  Verdict step(const std::function<at::Tensor()>& forward_backward);

  /// Collective, in place of `step` or `check`: all ranks skip the batch and put it on record, as
  /// after this rank has run out of memory. The others may call either.
  Verdict drop(std::string_view reason);

  /// Adds one micro-batch's loss, or a signal named in the options. Does not wait for the GPU.
  void observe(const at::Tensor& loss, double weight = 1);
  void observe(std::string_view signal, const at::Tensor& value, double weight = 1);
  /// Says that the loss changes on purpose with the next verdict, so that its new level is learnt
  /// afresh and not taken for damage. It is enough on one rank.
  void announce_change();
  /// Collective, and waits for the GPU. If the verdict is `applied`, the gradients are unscaled,
  /// averaged and clipped. If not, or if it throws, they are zeroed, buffers and random generators
  /// are as when the batch was drawn, and a rollback has been carried out.
  Verdict check(std::optional<LossScale> loss_scale = {});
  /// After each `check`. If the verdict is `applied`, it steps the optimizers and schedulers, and
  /// zeroes the gradients.
  void apply(const Verdict& verdict);

  /// For a loop without `batches`, after each draw. False if the batch is excluded: drop it; that
  /// is collective. Without this call, a skip restores the buffers but not the generators. Either
  /// way, `recover` goes back in place: the data goes on, and the batches in between are excluded.
  bool begin_batch();
  /// For a loop without `batches`: whether to call `save_checkpoint` before the next draw.
  bool checkpoint_due() const;
  /// Collective, between batches. Saves now. False, and nothing is saved, if a parameter, a buffer
  /// or the optimizers' state is not finite.
  bool save_checkpoint();

  const Position& position() const;
  /// Whether the ranks have agreed on a requested stop. `batches` then saves a checkpoint, and it
  /// and `epochs` give nothing more.
  bool stopped() const;
  /// What `recover` has done so far. Empty without that option.
  std::optional<RecoverySummary> recovery() const;
  /// For readings, exclusions, `request_stop`, `meet`, `fail` and `end_of_data`.
  Guard& engine();

 private:
  Verdict run_items(std::vector<detail::MicroBatchInHand> items, detail::BatchKind kind,
                    const std::function<at::Tensor(const std::any&)>& loss_of);

  std::unique_ptr<GuardedModel> impl_;
};

/// Collective. The guard's own averaging, for a loop without it. A gradient that no rank has stays
/// undefined; a sparse one becomes dense.
void average_gradients(const std::vector<at::Tensor>& parameters, Communicator& communicator);
/// The guard's own clipping, likewise. Returns the norm before it.
double clip_gradients(const std::vector<at::Tensor>& parameters, double max_norm);

}  // namespace spikeguard
