#include "trainer/trainer_options.hpp"

#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {

void require_usable(Communicator& communicator, const TrainerOptions& options,
                    bool has_validation) {
  struct Number {
    const char* name;
    std::int64_t value;
    std::int64_t least = 0;
  };
  const std::initializer_list<Number> numbers{
      {"num_train_steps", options.num_train_steps, 1},
      {"val_check_interval", options.val_check_interval},
      {"num_val_steps", options.num_val_steps.value_or(1), 1},
      {"accumulation", options.accumulation, 1},
      {"validation", has_validation ? 1 : 0},
      {"bf16", options.bf16 ? 1 : 0},
      {"guard.directory", options.guard.directory.empty() ? 0 : 1},
      {"log.per_rank", options.log.per_rank ? 1 : 0},
      {"log.monitors.every", options.log.monitors.every},
      {"debug.detect_anomaly", options.debug.detect_anomaly ? 1 : 0},
      {"debug.diagnose", options.debug.diagnose ? 1 : 0},
      {"debug.keep_evidence", options.debug.keep_evidence}};
  std::string json;
  for (const Number& number : numbers) {
    json += c10::str(json.empty() ? "{\"" : ",\"", number.name, "\":", number.value);
  }
  require_same_options(communicator, json + "}");
  for (const Number& number : numbers) {
    if (number.value >= number.least) continue;
    throw InputError(
        c10::str(number.name, " is ", number.value, ", but must be at least ", number.least));
  }
  if (options.debug.keep_evidence > 0 && options.guard.directory.empty()) {
    throw InputError("debug.keep_evidence needs the option guard.directory");
  }
  on_every_rank(communicator, [&] {
    if (asks_for_rollback(options.guard) && options.torch.checkpoint_every == 0) {
      throw InputError("the action rollback needs checkpoints, but checkpoint_every is 0");
    }
  });
  if (options.schedule && !options.torch.schedulers.empty()) {
    throw InputError("schedule and torch.schedulers would both set the learning rate; give one");
  }
}

}  // namespace spikeguard
