#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

// The part of an adapter that runs the user's loss function, so that the engine can try things: a
// batch again, part of it, or a batch from earlier.
namespace spikeguard::detail {

/// The batch in hand, or one of two micro-batches that the adapter has kept a copy of.
enum class Held { in_hand, known, hard };

/// Some samples of one micro-batch.
struct Part {
  Held held = Held::in_hand;
  std::size_t micro_batch = 0;
  /// Empty for all of them. A place may stand twice.
  std::vector<std::int64_t> places = {};
  /// What its mean loss counts for, beside 1 for a whole micro-batch.
  double factor = 1;
};

/// One loss for each sample, or one for all. None for a micro-batch with nothing to learn from.
using Losses = std::vector<double>;

/// This rank's batch, with the function that gives its loss. The model's own passes may be
/// collective, so all ranks make the same calls, each with parts of its own.
class BatchRunner {
 public:
  BatchRunner() = default;
  BatchRunner(const BatchRunner&) = delete;
  BatchRunner& operator=(const BatchRunner&) = delete;
  virtual ~BatchRunner() = default;

  virtual std::size_t micro_batches() = 0;
  /// How many samples one holds; 0 if that cannot be told, or it cannot be taken apart.
  virtual std::int64_t size(std::size_t micro_batch) = 0;
  /// Whether a function of the user's takes it apart.
  virtual bool user_selects() = 0;
  /// Their indices in the dataset; empty if the loader cannot tell.
  virtual std::vector<std::int64_t> indices(std::size_t micro_batch) = 0;
  virtual void keep(Held as, std::size_t micro_batch) = 0;

  /// Runs each part forward and observes its mean loss, then runs backward on that times its factor
  /// and over the count of micro-batches. `probed` and the result are those of a `Pass`.
  virtual std::string train(std::span<const Part> parts, bool probed) = 0;
  /// Of each part in the last `train`.
  virtual std::vector<Losses> trained_losses() = 0;
  /// Forward alone, without gradients. Empty if the loss function takes the micro-batch, but not
  /// this part of it.
  virtual std::optional<Losses> evaluate(const Part& part) = 0;
};

/// The size of this rank's part of one trained parameter.
struct WeightSize {
  std::string name;
  std::int64_t elements = 0;
  double norm = 0;
};

}  // namespace spikeguard::detail
