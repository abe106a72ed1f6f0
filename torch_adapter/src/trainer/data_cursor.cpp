#include "trainer/data_cursor.hpp"

namespace spikeguard {

void seed_for(GuardedModel& model, SeedUse use, std::int64_t index) {
  // Ranks that each take a share of one shuffle must shuffle alike.
  const int rank = use == SeedUse::epoch ? 0 : model.communicator.rank();
  const std::int64_t seed = model.engine.options().data_order.seed.value_or(0);
  model.generators.seed(derive_seed(seed, use, index, rank));
}

void DataCursor::follow(GuardedModel& model) {
  const bool was_loaded = loads_ != model.loads;
  if (was_loaded || epoch_ != model.engine.position().epoch) go_to(model, was_loaded);
}

void DataCursor::go_to(GuardedModel& model, bool was_loaded) {
  const Position& position = model.engine.position();
  seed_for(model, SeedUse::epoch, position.epoch);
  source_.start(position.epoch);
  const bool is_mine = was_loaded && model.loaded_rank_count == model.communicator.size();
  if (position.batch_in_epoch > 0 && !source_.seek(position, is_mine ? told : "")) {
    for (std::int64_t behind = position.batch_in_epoch; behind > 0; --behind) {
      if (!draw_at(model, position.batch - behind).empty()) continue;
      throw InputError(c10::str("the data of epoch ", position.epoch, " ends before its batch ",
                                position.batch_in_epoch, ", where the run is to go on"));
    }
  }
  epoch_ = position.epoch;
  loads_ = model.loads;
  note_place();
}

std::vector<MicroBatch> DataCursor::draw(GuardedModel& model) {
  return draw_at(model, model.engine.position().batch);
}

std::vector<MicroBatch> DataCursor::draw_at(GuardedModel& model, std::int64_t batch) {
  seed_for(model, SeedUse::draw, batch);
  std::vector<MicroBatch> micro_batches;
  while (std::ssize(micro_batches) < accumulation_) {
    auto next = source_.next();
    if (!next) break;
    micro_batches.push_back(std::move(*next));
  }
  return micro_batches;
}

}  // namespace spikeguard
