#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "logs/choice.hpp"

namespace spikeguard::logs {

/// Tells a console log's training lines from the summaries, settings and prose between them.
class LineFilter {
 public:
  LineFilter(const Choice& choice, const Survey& survey, Context& context);

  /// Whether the record counts. A later stage's names are changed to the chosen ones.
  bool accept(Record& record);

 private:
  bool looks_usual(const Record& record, bool has_step) const;
  bool accept_as_stage(Record& record);

  const Choice& choice_;
  Context& context_;
  bool others_stand_apart_ = false;
  /// Losses that are printed between the training lines, and so belong to the same stage.
  std::set<NameId> bystanders_;
  /// What the training lines print beside the loss. Without a step, only that marks them.
  std::set<NameId> companions_;
  std::optional<NameId> stage_loss_;
  std::optional<double> last_step_;
};

/// Makes rows of records: it takes the chosen values, joins the records of one step, numbers the
/// rows and marks the restarts.
class RowAssembler {
 public:
  RowAssembler(const Choice& choice, Context& context);

  void add(const Record& record);
  /// Hands over the row that was waiting for more values of its step.
  void flush();
  bool holds_a_row() const { return held_.filled > 0; }
  /// False if no row is ready.
  bool take(Row& row);

 private:
  /// Values lie in one list: loss, gradient norm and signals, then the same for each rank.
  struct Draft {
    std::vector<std::optional<double>> values;
    std::size_t filled = 0;
    std::optional<double> step;
    std::optional<double> epoch;
  };

  void place(Row& row);
  void spot_running_mean(double loss, bool new_epoch);

  const Choice& choice_;
  Context& context_;
  /// For each name, where its values go.
  std::vector<std::vector<std::size_t>> slots_;
  std::size_t width_ = choice_.values().size();
  std::size_t lead_slot_ = choice_.loss ? 0 : choice_.grad_norm ? 1 : 2;
  std::size_t columns_ = 0;
  Draft held_;
  Draft next_;
  std::deque<Row> ready_;

  std::int64_t last_step_ = -1;
  std::int64_t earlier_epochs_ = 0;
  double last_epoch_ = -1;  ///< a log may name an epoch only once it is over
  double last_loss_ = 0;
  std::int64_t rows_ = 0;
  std::int64_t shared_steps_ = 0;
  std::deque<double> moves_;  ///< how far the last few losses lay from the ones before
  std::int64_t rows_in_epoch_ = 0;
  std::int64_t mean_signs_ = 0;
};

}  // namespace spikeguard::logs
