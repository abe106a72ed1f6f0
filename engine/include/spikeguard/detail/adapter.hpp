#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "spikeguard/checkpoint_store.hpp"
#include "spikeguard/detail/tally.hpp"
#include "spikeguard/detail/text.hpp"
#include "spikeguard/detail/training_state.hpp"
#include "spikeguard/detail/trials.hpp"
#include "spikeguard/guard.hpp"

// All that an adapter for a framework needs, beside the public headers. The engine asks and the
// adapter does: it implements `Adapter`, `TrainingState` and `Cursor`, and hands the user's calls
// to `GuardedRun`.
namespace spikeguard::detail {

/// One micro-batch's loss, or its value of a signal.
struct Observation {
  std::string signal;
  double value = 0;
  double weight = 1;
};

/// When the random generators were remembered.
enum class Moment { batch_drawn, pass_begun, trial_begun, known_pass_begun };

/// A tensor of the training state that holds a NaN or an infinity.
struct NonFiniteTensor {
  /// "head.weight" for a trainable parameter; else such as "frozen parameter head.bias", "buffer
  /// norm.running_var" or "exp_avg_sq of head.weight in the optimizer".
  std::string name;
  /// A trainable parameter or optimizer state. A parameter that no optimizer holds is frozen.
  bool is_optimized = false;
  /// It holds no NaN and no +inf.
  bool only_minus_infinity = false;
};

/// The state as it is, or with the buffers as `restore_buffers` would leave them, or only the
/// buffers as they are.
enum class Scanned { live, remembered, buffers };

/// A model with its optimizers, as the engine sees it. No call decides anything, and none is
/// collective unless it says so.
class Adapter {
 public:
  Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  /// Collective. Gives every rank the parameters of rank 0, frozen ones too, unless they are
  /// sharded or a wrapper does so. Throws InputError on all ranks if their models differ.
  virtual void share_weights() = 0;

  virtual TrainingState& state() = 0;
  virtual Gradients& gradients() = 0;
  /// Unscales the gradients, and hands over what was observed since the last call.
  virtual std::vector<Observation> take_observations() = 0;
  /// Whether the work is queued on a device, which idles if the host is slow after a wait.
  virtual bool is_on_a_device() { return false; }
  /// For the `Claim` of that name, which an adapter takes before it averages.
  virtual bool has_same_gradients() { return false; }
  /// Null unless the verdict's all-reduce is best made on that device.
  virtual Tallier* tallier() { return nullptr; }
  virtual bool scaler_can_back_off() = 0;
  /// After a batch that was applied or that overflowed.
  virtual void update_scaler(bool /*overflow*/) {}

  virtual void clear_gradients() = 0;
  virtual void drop_observations() = 0;
  virtual void remember_buffers() = 0;
  virtual void restore_buffers() = 0;
  /// A second copy, which holds what the batch's own pass made of them while a trial runs.
  virtual void set_buffers_aside() = 0;
  virtual void bring_buffers_back() = 0;
  virtual void remember_generators(Moment moment) = 0;
  virtual void restore_generators(Moment moment) = 0;
  /// Whether the loader's item was a bare number, and the generators have moved since it was drawn.
  virtual bool may_have_drawn_data() { return false; }
  /// A batch was refused for its events and undone. The weights are still those that it met.
  virtual void on_refusal(const Verdict& /*verdict*/) {}

  /// Among this rank's trainable parameters, optimizer state, frozen parameters and buffers, in
  /// that order. A tensor whose values cannot be read is passed over.
  virtual std::vector<NonFiniteTensor> non_finite_tensors(Scanned scanned) = 0;

  /// Of the first parameter group, for the log.
  virtual std::optional<double> learning_rate() = 0;
  /// The highest of all groups; 0 if they have none.
  virtual double highest_rate() = 0;
  virtual std::vector<WeightSize> weight_sizes() = 0;
  /// Exchanges the values of the trained parameters with those in a snapshot.
  virtual void swap_weights(int slot) = 0;
  /// Steps the optimizers at `lr_scale` times their rates, then the schedulers. An optimizer that
  /// needs a closure, as LBFGS does, is given `evaluate`, which returns the loss of all ranks and
  /// leaves their gradients. It is empty if the batch cannot be run again.
  virtual void step(double lr_scale, const std::function<double()>& evaluate) = 0;
  virtual void step_schedulers() {}

  /// The words in which the other ranks are told of an error on this one. Empty lets the error
  /// pass as it is and leaves the batch open, where they may be waiting in a collective that is not
  /// the guard's.
  virtual std::optional<std::string> failure_text(const std::exception& error) = 0;
};

/// One rank's data, at the guard's position.
class Cursor {
 public:
  /// `surplus` is a batch that some other rank is already known to lack.
  enum class Drawn { batch, nothing, surplus };

  Cursor() = default;
  Cursor(const Cursor&) = delete;
  Cursor& operator=(const Cursor&) = delete;
  virtual ~Cursor() = default;

  /// Before each checkpoint and draw: moves to the guard's position, if that has jumped.
  virtual void follow() {}
  virtual Drawn draw() = 0;
  /// The batch that was drawn last is excluded, and the guard has moved past it.
  virtual void left_out() {}
  /// If not, `recover` goes back in place.
  virtual bool can_go_back() { return true; }
};

/// Runs the forward and backward pass of the batch in hand, and observes its loss. If `probed`, it
/// returns where the first NaN or infinity was born on this rank, or nothing.
using Pass = std::function<std::string(bool probed)>;

struct RunSettings {
  /// Steps between checkpoints; 0 for none but those that are asked for.
  std::int64_t checkpoint_every = 0;
  int keep_checkpoints = 3;
  /// Off where the user or a framework keeps the checkpoints: no resume, and no save at a stop.
  bool owns_checkpoints = true;
  /// Null for the run's folder.
  CheckpointStore* store = nullptr;
  /// The store saves all of the adapter's state by itself, and not just the model and optimizers.
  bool store_keeps_all = false;
  /// Steps between restore points in memory, and the most bytes that they may take on this rank.
  std::int64_t snapshot_every = 0;
  std::optional<std::uint64_t> snapshot_memory;
  /// The loop ends after a count of steps, and would draw for ever to reach it.
  bool counts_steps = false;
  bool tensorboard = false;
  /// Log each rank's own values too.
  bool log_ranks = false;
};

/// A guard with its checkpoints and logs, which puts all that surrounds a verdict in order:
///
///     start
///     while (next_epoch) { begin_loop; while (next_batch) { judge; apply; end_batch } }
///     finish_epochs
///
/// Calls are collective unless they are const or say otherwise. Not thread-safe. The communicator
/// and the adapter must outlive it.
class GuardedRun {
 public:
  /// Asks nothing of the adapter yet. Throws InputError on every rank for bad options or files.
  GuardedRun(Communicator& communicator, Adapter& adapter, GuardOptions options,
             const RunSettings& settings);
  GuardedRun(const GuardedRun&) = delete;
  GuardedRun& operator=(const GuardedRun&) = delete;
  ~GuardedRun();

  Guard& guard() const;
  /// Makes the ranks' weights equal, resumes if there is a checkpoint, and writes options.json.
  void start();
  /// Opens the logs now and not at the first row, to refuse a metrics.csv that is not ours.
  void open_log();

  /// Ends the last epoch if its loop was left early. False after a requested stop. Local.
  bool next_epoch(bool first);
  /// Before the first `next_batch` of a loop, which is over the rest of the present epoch.
  void begin_loop();
  /// At the start of a run, with what the loader shows of the option `data_order`. Throws
  /// InputError if batches were excluded under another order.
  void note_data_order(const DataOrder& shown);
  /// Takes the restore points that are due, and draws until a batch is not excluded. False at the
  /// end of the epoch, after a rollback into an earlier one, and after a requested stop. Where no
  /// further loop is known to follow, it saves a last checkpoint and calls `finish`.
  bool next_batch(Cursor& cursor);
  /// After the last epoch: leaves a checkpoint, where they are on, and calls `finish`.
  void finish_epochs();
  /// Waits for a save in the background, and is local if there is none. Sums `recover` up. Throws
  /// TrainingSpikeException if a restore point was refused and no check has dealt with that since.
  void finish();
  /// Whether a stop was requested and agreed. Only `load_state` takes it back.
  bool stopped() const;
  /// The verdict that ended the present loop; its `stop` is `none` if none did.
  const Verdict& ending() const;

  /// For a loop that draws by itself. One of these follows each draw: `open_batch`, which marks
  /// what a refusal returns to, or `pass_over` if `leaves_out_next`. `begin_batch` chooses. A loop
  /// that calls neither runs every batch, and a refusal leaves its generators alone.
  ///
  /// `recover` cannot send such a loop back in its data. So it goes back *in place*: the model, the
  /// optimizers and the guard return, while the data, the schedule and the generators go on, and
  /// the batches in between are excluded. A later run is given those batches too, and applies none.
  bool begin_batch();
  bool leaves_out_next();
  void open_batch();
  Verdict pass_over();
  /// Whether the schedule moves on: the batch is applied, or the run on record applied it first.
  bool counts_as_step(const Verdict& verdict) const;
  /// Whether a batch was opened and has no verdict yet.
  bool batch_is_open() const;
  /// Undoes the open batch, if there is one. Local.
  void discard_batch();

  /// The verdict on what `pass` observes, or on what was observed already. With `may_retry`, a
  /// pass with a NaN or infinity runs twice. A batch that is not applied has been undone and its
  /// rollback carried out, also if this throws an Error.
  Verdict judge(const Pass& pass = {}, bool may_retry = true);
  /// The same for a batch that the engine runs, and under `recover` experiments with.
  Verdict judge(BatchRunner& batch, bool may_retry = true);
  /// For a caller that sets the learning rates after the verdict: makes `lr_scale` fit them. Local.
  void follow_rates(Verdict& verdict) const;
  /// If the verdict is `applied`, steps and clears the gradients. Local, unless an optimizer asks
  /// for the pass again.
  void apply(const Verdict& verdict, const Pass& pass = {});
  void apply(const Verdict& verdict, BatchRunner& batch);
  /// Writes the batch's row. Local.
  void end_batch();
  /// `judge` and `end_batch`, for a caller that steps by itself. `recover` compares weights on
  /// `rerun`, of which it only calls `micro_batches`, `keep` and `evaluate`.
  Verdict check(BatchRunner* rerun = nullptr);
  /// In place of a verdict: the batch is undone on this rank, and skipped on all.
  Verdict drop(std::string_view reason);
  /// All three.
  Verdict step(const Pass& pass = {});
  Verdict step(BatchRunner& batch);
  /// Empty without `recover`.
  std::optional<RecoverySummary> recovery() const;
  /// How many of the batches so far are excluded.
  std::int64_t excluded_so_far() const;
  /// Averages the local gradients of a further pass within one step, and returns the mean loss.
  double average_pass(double loss, double weight = 1);

  /// Says something to the other ranks in the next check. Local.
  void claim(Claim claim, bool holds);
  /// Whether all ranks said so in the last check. It is true only once. Local.
  bool take_claim(Claim claim);

  /// Adds a column to the next row. Local.
  void log(std::string name, double value);
  /// Puts the rows on disk, before a checkpoint that is not the guard's. Local.
  void sync_log();

  bool checkpoint_due() const;
  bool snapshot_due() const;
  /// Between batches. It returns when the checkpoint is complete. False, and nothing is saved, if
  /// any rank's state is not finite.
  bool save_checkpoint();
  /// Before a checkpoint that is not the guard's. Throws TrainingSpikeException if any rank's state
  /// is not finite. Buffers that only the open batch has spoilt are put back instead.
  void require_finite_state();
  /// The first tensor of this rank that would keep a checkpoint from being saved. Local.
  std::optional<std::string> non_finite_state();
  /// For a framework that resumes before it makes the guard: these tensors were finite until then,
  /// so they are not meant to be otherwise. Local.
  void withdraw_exemptions(const std::vector<std::string>& names);
  /// Goes on from a `Guard::save` that was kept elsewhere. Local.
  void load_state(std::string_view state);

  /// Runs work that may fail on this rank alone. If it does, and the adapter has words for it, all
  /// ranks throw RankFailure.
  void or_fail_together(const std::function<void()>& work);
  /// Where the run's folder is now, which a rename may have changed. Empty but on rank 0.
  std::filesystem::path folder() const;
  /// For `inspect`: the program is done with the run, after this error if there is one. The
  /// destructor does the same, but cannot know the error. Local.
  void note_exit(std::optional<std::string> error);
  /// Tells the user, on rank 0 alone.
  void tell(std::string_view text) const;
  /// Stores the bytes that `rank` gives, and keeps only the latest `keep` of such files.
  void save_evidence(std::int64_t batch, int rank, std::string_view bytes, int keep);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// What `save_evidence` stored in a run's folder. Throws InputError if there is none of that batch.
std::string read_evidence(const std::filesystem::path& directory, std::int64_t batch);

/// Whether the guard may change anything, and does not only watch.
inline bool may_intervene(const GuardOptions& options) { return options.enabled && !options.watch; }
/// Whether a check reads the gradients at all.
inline bool reads_gradients(const GuardOptions& options, bool has_scaler) {
  return options.enabled || has_scaler || options.max_grad_norm;
}
/// Whether any signal or policy names `rollback`.
bool asks_for_rollback(const GuardOptions& options);
/// The first event with the verdict's action. There must be one.
const Event& deciding_event(const Verdict& verdict);

/// Collective. Runs `work` on every rank. If it throws on any, the first such error is thrown on
/// all: as InputError if it was one, else as Error.
void on_every_rank(Communicator& communicator, const std::function<void()>& work);
/// Collective. Runs `work` on rank 0, and returns its result or throws its error on every rank.
std::string on_rank_zero(Communicator& communicator, const std::function<std::string()>& work);
/// Collective. Throws InputError on every rank, naming the first field in which some rank's JSON
/// object differs from rank 0's.
void require_same_options(Communicator& communicator, std::string_view json);
/// Collective, for a `Communicator::scatter`. The length of each of rank 0's parts, on every rank.
/// Throws Error on every rank unless there is one part per rank.
std::vector<std::size_t> share_part_lengths(Communicator& communicator,
                                            const std::vector<std::string>& parts);
/// Tells the user, once for the whole job.
void report(const Communicator& communicator, const GuardOptions& options, std::string_view text);

}  // namespace spikeguard::detail
