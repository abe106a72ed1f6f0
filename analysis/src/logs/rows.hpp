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
  /// With `follow_stages`, a later stage of the run may call its loss by another name.
  LineFilter(const Choice& choice, const Survey& survey, bool follow_stages, Context& context);

  /// Whether the record counts. A later stage's names are changed to the chosen ones.
  bool accept(Record& record);

 private:
  bool accompanied(const Record& record) const;
  bool looks_usual(const Record& record, bool has_step) const;
  bool accept_as_stage(Record& record);

  const Choice& choice_;
  Context& context_;
  bool follow_stages_;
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
    std::optional<double> rank;
  };

  bool joins(const Draft& next) const;
  void place(Row& row, bool leads);

  const Choice& choice_;
  Context& context_;
  /// For each name, where its values go.
  std::vector<std::vector<std::size_t>> slots_;
  std::size_t width_;
  std::size_t lead_slot_;
  std::size_t columns_ = 0;
  Draft held_;
  Draft next_;
  std::deque<Row> ready_;

  bool placed_any_ = false;
  std::int64_t last_step_ = -1;
  std::int64_t earlier_epochs_ = 0;
  std::optional<double> last_epoch_;
  std::optional<double> first_rank_;
};

}  // namespace spikeguard::logs
