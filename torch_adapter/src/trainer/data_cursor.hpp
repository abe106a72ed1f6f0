#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "loop/guarded_model.hpp"
#include "trainer/forward.hpp"

namespace spikeguard {

/// Keeps a source at the guard's position, through epochs, resumes and rollbacks. Not collective.
class DataCursor {
 public:
  DataCursor(DataSource& source, int accumulation) : source_(source), accumulation_(accumulation) {}

  /// Before each draw. Moves the source only if the guard has jumped.
  void follow(GuardedModel& model);
  /// The micro-batches of the next batch; none at the end of the epoch.
  std::vector<MicroBatch> draw(GuardedModel& model);

  /// After each batch that is complete.
  void note_place() { told = source_.tell(); }

  /// What the source told before the next batch, for a checkpoint.
  std::string told;

 private:
  std::vector<MicroBatch> draw_at(GuardedModel& model, std::int64_t batch);
  void go_to(GuardedModel& model, bool was_loaded);

  DataSource& source_;
  int accumulation_;
  std::optional<std::int64_t> epoch_;
  std::int64_t loads_ = 0;
};

/// Seeds the generators for one use on this rank.
void seed_for(GuardedModel& model, SeedUse use, std::int64_t index);

}  // namespace spikeguard
