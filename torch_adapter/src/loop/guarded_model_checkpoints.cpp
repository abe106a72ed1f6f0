#include <algorithm>
#include <sstream>

#include "loop/averaging.hpp"
#include "loop/guarded_model.hpp"
#include "loop/model_state.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/detail/text.hpp"

namespace spikeguard {
namespace {

// Averaging between different models would fail in the transfer, or worse, succeed.
void require_same_parameters(Communicator& communicator, const std::string& lines) {
  std::istringstream reference(communicator.broadcast(lines));
  on_every_rank(communicator, [&] {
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

}  // namespace

bool GuardedModel::is_sharded() const {
  return std::ranges::any_of(named_parameters(model, optimizers), [&](const auto& each) {
    return gradients_.placement_of(each.first) == Placement::sharded;
  });
}

void GuardedModel::start() {
  std::vector<at::Tensor> common;
  std::string shapes;
  for (const auto& [name, parameter] : named_parameters(model, optimizers)) {
    if (gradients_.placement_of(name) == Placement::sharded) continue;
    common.push_back(parameter);
    shapes += printable(name) + " as " + type_and_shape(parameter) + "\n";
  }
  require_same_parameters(communicator, shapes);
  if (const auto restored = checkpoints.resume()) {
    load(*restored);
  } else {
    broadcast_values(common, communicator);
  }
}

bool GuardedModel::save_checkpoint() {
  std::string shared;
  std::string own;
  bool finite = false;
  or_fail_together([&] {
    if (batch_open) throw InputError("a checkpoint can only be saved between batches");
    gradients_.refresh();
    finite = !gradients_.non_finite_weight();
    TensorFile shared_file;
    TensorFile own_file;
    if (const bool sharded = is_sharded(); sharded || communicator.rank() == 0) {
      TensorFile& file = sharded ? own_file : shared_file;
      save_weights(named_parameters(model, optimizers), file);
      save_optimizers(optimizers, options, file);
    }
    save_buffers(model, own_file);
    save_random(loaded_random ? *loaded_random : generators.state(), "random/", own_file);
    save_random(epoch_random, "epoch_random/", own_file);
    for (const auto& [name, extra] : options.extra_state) {
      own_file.put_text("extra/" + name, extra.save());
    }
    shared = shared_file.bytes();
    own = own_file.bytes();
  });
  return checkpoints.save(shared, own, finite);
}

void GuardedModel::load(const Restored& restored) {
  ++loads;
  loaded_rank_count = restored.rank_count;
  on_every_rank(communicator, [&] {
    try {
      const TensorFile shared(restored.shared);
      const TensorFile own(restored.own);
      const bool sharded = own.has("optimizers");
      if (restored.rank_count != communicator.size() &&
          (sharded || !engine.options().data_order.global_batch_size)) {
        throw InputError(
            c10::str("it was saved on ", restored.rank_count, " ranks and this run has ",
                     communicator.size(),
                     sharded ? ", but its parameters are sharded"
                             : "; set data_order.global_batch_size if the same samples follow"));
      }
      load_weights(sharded ? own : shared, named_parameters(model, optimizers));
      load_optimizers(sharded ? own : shared, optimizers, options);
      load_buffers(own, model);
      for (const auto& [name, extra] : options.extra_state) extra.load(own.text("extra/" + name));
      epoch_random = load_random(own, "epoch_random/");
      generators.restore(loaded_random.emplace(load_random(own, "random/")));
    } catch (const InputError& error) {
      throw InputError(c10::str("the checkpoint at batch ", engine.position().batch, " in ",
                                printable(engine.options().directory.string()),
                                " does not fit this run: ", error.what()));
    }
  });
  remember_buffers();
}

}  // namespace spikeguard
