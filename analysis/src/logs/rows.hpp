#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "logs/choice.hpp"

namespace spikeguard::logs {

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
