#include "spikeguard/loaders.hpp"

#include "loop/guarded_model.hpp"

namespace spikeguard::detail {
namespace {

// A stock loader shuffles with the generator that dropout uses. So its epoch is begun with the
// state that it first had, and training goes on with the present one.
void place_cursor(GuardedModel& model, BatchCursor& cursor) {
  const Position& position = model.engine.position();
  const RandomState now = model.loaded_random ? *model.loaded_random : model.generators.state();
  if (position.batch_in_epoch == 0) model.epoch_random = now;
  model.generators.restore(model.epoch_random);
  if (!cursor.place(position.epoch, position.batch_in_epoch)) {
    throw InputError(c10::str("the data of epoch ", position.epoch, " ends before its batch ",
                              position.batch_in_epoch, ", where the run is to go on"));
  }
  model.generators.restore(now);
  cursor.placed_after_loads = model.loads;
}

}  // namespace

bool draw_batch(GuardedModel& model, BatchCursor& cursor, bool first) {
  const Position& position = model.engine.position();
  if (first) {
    cursor.loop_epoch = position.epoch;
    cursor.placed_after_loads.reset();
    model.stop_requested = false;
    if (model.batch_open) model.discard_batch();
  } else if (model.batch_open) {
    model.engine.fail("the batch was drawn, but got no step() or check()");
  }
  do {
    if (model.stop_requested) {
      if (!model.engine.options().directory.empty()) model.save_checkpoint();
      return false;
    }
    if (position.epoch != cursor.loop_epoch) return false;
    if (cursor.placed_after_loads != model.loads) {
      model.or_fail_together([&] { place_cursor(model, cursor); });
    }
    if (model.checkpoints.due()) model.save_checkpoint();
    bool has_data = false;
    model.or_fail_together([&] { has_data = cursor.draw(); });
    if (!has_data) {
      model.loaded_random.reset();
      model.engine.end_of_data();
      return false;
    }
  } while (!model.begin_batch());
  return true;
}

bool Epochs::next(bool first) {
  Guard& engine = model_->engine;
  if (!first && model_->stop_requested) return false;
  if (!first && engine.position().epoch == epoch_) engine.end_epoch();
  epoch_ = engine.position().epoch;
  return epoch_ < count_;
}

}  // namespace spikeguard::detail
