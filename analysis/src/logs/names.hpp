#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

// The names in a log, and what their words say about the values.
namespace spikeguard::logs {

/// How well a name fits the training loss, worst first.
enum class LossFit {
  none,
  auxiliary,  ///< z_loss, aux_loss: never taken unasked
  implied,    ///< "train", as against "val"
  component,  ///< policy_loss, loss_bbox
  averaged,   ///< loss_epoch, avg_loss
  objective,  ///< lm loss
  plain,      ///< loss, train/loss, total_loss
};

/// How well a name fits the step, worst first.
enum class StepFit { none, epoch, guess, batch, iteration, timestep, step, global_step };

/// How plainly a name says that each of its values is a series of its own.
enum class SeriesFit {
  none,
  label,  ///< rank, model: it holds for its own row
  run,    ///< run, seed, fold: it holds until it is given again
};

/// What part of a run some values belong to.
enum class Phase { unsaid, training, validation, summary };

/// What the words of a name say about its values.
struct Meaning {
  /// Whatever the phase.
  LossFit loss = LossFit::none;
  /// 0: not the norm of the whole gradient, 1: perhaps, or an average of it, 2: plainly so.
  int grad_norm = 0;
  StepFit step = StepFit::none;
  Phase phase = Phase::unsaid;
  SeriesFit series = SeriesFit::none;
  bool anonymous = false;     ///< "value", "y": named by something else
  bool names_phase = false;   ///< a column of "train" and "val"
  bool names_metric = false;  ///< a column that says what "value" is
  bool closes_run = false;    ///< only a closing summary has it

  bool held_out() const { return phase == Phase::validation || phase == Phase::summary; }
  bool training_loss() const { return loss != LossFit::none && !held_out(); }
  bool validation_loss() const { return loss != LossFit::none && phase == Phase::validation; }
  bool whole_loss() const { return loss >= LossFit::objective && !held_out(); }
  bool measures() const { return loss != LossFit::none || grad_norm > 0; }
  bool places() const { return step != StepFit::none || series != SeriesFit::none; }
};

Meaning meaning_of(std::string_view name);

/// The latest phase that any word of the text names.
Phase phase_of(std::string_view text);

/// These take one word in lower case.
Phase phase_of_word(std::string_view word);
bool is_step_word(std::string_view word);
/// It changes what a step word after it means: "global step", "per step".
bool qualifies_step(std::string_view word);
bool is_unit(std::string_view word);
bool is_log_level(std::string_view word);

/// In lower case, split at punctuation, digits and humps: "train/lmLoss2" is train lm loss 2.
std::vector<std::string> words_of(std::string_view name);
/// What stands before the " - " of "run - train/loss", if anything.
std::string_view run_of(std::string_view name);
/// What stands after the run and the last slash.
std::string_view leaf_of(std::string_view name);

/// How well a name answers to what a user typed: by its end, by its words, or letter for letter.
enum class Match { none, ending, words, exact };
Match match_of(const std::string& name, const std::string& text);

/// "loss/rank3".
std::string rank_column(const std::string& signal, int rank);

/// Only spikeguard's own log has it.
inline constexpr std::string_view own_version_column = "spikeguard_format";
/// What the readers call a number that may be the epoch, and the words that a line is made of.
inline constexpr std::string_view outer_count = "outer";
inline constexpr std::string_view kind_of_line = "line";

using NameId = std::size_t;

struct Name {
  std::string text;
  Meaning meaning;
  /// How many values it has had, and the fewest characters that one of them took.
  std::int64_t values = 0;
  std::size_t narrowest = std::numeric_limits<std::size_t>::max();
};

/// Every name in a log, numbered in order of appearance, so that each is analysed once.
class Names {
 public:
  /// Adds the name if it is new. Throws InputError past the limit.
  NameId id(std::string_view text);
  std::optional<NameId> find(std::string_view text) const;

  Name& operator[](NameId id) { return names_[id]; }
  const Name& operator[](NameId id) const { return names_[id]; }
  std::size_t size() const { return names_.size(); }

 private:
  std::deque<Name> names_;
  std::unordered_map<std::string_view, NameId> ids_;
};

}  // namespace spikeguard::logs
