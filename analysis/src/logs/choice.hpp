#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "logs/formats.hpp"

// Which of a log's names are its loss, its gradient norm and its step.
namespace spikeguard::logs {

inline constexpr std::string_view no_column = "none";

/// What the first records of a log hold under one name.
struct Tally {
  std::size_t count = 0;
  std::vector<const Record*> records;  ///< less those that can make no row
  bool wanted = false;                 ///< it could become a column
  bool leads = false;                  ///< it could become the first

  /// How many of its records also have that name.
  std::size_t beside(NameId other) const;
  bool overlaps(const Tally& other) const;
};

/// The beginning of a log, from which its columns are chosen. Its size is bounded.
class Survey {
 public:
  explicit Survey(const Context& context);

  void add(Record record);
  /// More records are unlikely to change the choice, or there is no room for them.
  bool complete() const;
  /// A followed log has shown enough not to wait for more.
  bool enough_for_now() const;

  const Tally& operator[](NameId name) const;
  /// The names that have a value, in order of appearance.
  std::vector<NameId> seen() const;

  /// Less those that can make no row.
  std::deque<Record> records;

 private:
  void learn_new_names();

  const Context& context_;
  std::vector<std::string> asked_;    ///< the names that the user gave
  std::vector<std::string> missing_;  ///< those of them that have had no value
  std::vector<Tally> tallies_;
  std::size_t room_used_ = 0;
  std::size_t most_losses_ = 0;  ///< how often the most frequent of the possible losses has come
  std::size_t awaited_ = 0;      ///< names that could become a column, but have had no value
};

/// The names whose values make the rows.
struct Choice {
  std::optional<NameId> loss;
  std::optional<NameId> grad_norm;
  std::vector<NameId> signals;
  std::optional<NameId> step;
  std::optional<NameId> epoch;
  /// What shows how far a run has got: the step, or else a count such as that of tokens.
  std::optional<NameId> clock;
  /// In console output, how the lines with the training loss are built.
  std::optional<LineShape> shape;
  /// What the user is told, and gets from `LogReader::columns`.
  Columns columns;

  /// The loss, the gradient norm, then the signals.
  std::vector<std::optional<NameId>> values() const;
  /// The first of them that there is.
  NameId lead() const { return loss ? *loss : grad_norm ? *grad_norm : signals.front(); }
  bool fits(const Record& record) const { return !shape || record.shape.fits(*shape); }
};

/// Throws InputError where there is nothing to choose, or several things.
Choice choose_columns(const Survey& survey, Context& context);
/// Its part that sets the epoch, the clock and, if that is still open, the step.
void choose_counts(const Survey& survey, Choice& choice, Context& context);

}  // namespace spikeguard::logs
