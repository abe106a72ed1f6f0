#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "analysis/log_reader.hpp"
#include "logs/formats.hpp"

// Which of a log's names are its loss, its gradient norm and its step.
namespace spikeguard::logs {

/// What the first records of a log hold under one name.
struct Tally {
  std::size_t count = 0;
  std::size_t beside_validation = 0;  ///< in records that also have a validation loss
  std::size_t stepwise = 0;           ///< on console lines that have a step
  std::size_t first = 0;              ///< places among the records
  std::size_t last = 0;
  std::uint64_t digest = 0;  ///< equal for names with equal values

  bool overlaps(const Tally& other) const { return first <= other.last && last >= other.first; }
};

/// The beginning of a log, from which its columns are chosen. Its size is bounded.
class Survey {
 public:
  Survey(const Names& names, const ReadOptions& options);

  void add(Record record);
  /// More records are unlikely to change the choice, or there is no room for them.
  bool complete() const;
  /// How often the most frequent of the possible losses has come.
  std::size_t most_losses() const { return most_losses_; }
  bool has_all_asked_for() const;
  /// A name that could become a column is known, but has had no value.
  bool awaits_values() const { return awaited_ > 0; }

  const Tally& operator[](NameId name) const;
  /// The names that have a value, in order of appearance.
  std::vector<NameId> seen() const;
  /// The names that a user may mean by `text`: the exact one, else those that differ only in
  /// letter case and punctuation, else those that end in it.
  std::vector<NameId> matching(const std::string& text) const;

  /// Less those that can make no row.
  std::deque<Record> records;

 private:
  struct Entry {
    Tally tally;
    std::vector<std::size_t> answers;  ///< which of the names that the user asked for it matches
    bool wanted = false;               ///< it could become a column
    bool leads = false;                ///< it could become the first
  };

  void learn_new_names();

  const Names& names_;
  std::vector<std::string> asked_;
  bool loss_is_named_;
  std::vector<Entry> entries_;
  std::vector<bool> found_;
  std::size_t added_ = 0;
  std::size_t room_used_ = 0;
  std::size_t most_losses_ = 0;
  std::size_t awaited_ = 0;
};

inline constexpr std::string_view no_column = "none";

/// The name that counts these records best, judged by its words and by its values.
std::optional<NameId> choose_step(const std::vector<const Record*>& records, Context& context);

/// The names whose values make the rows.
struct Choice {
  std::optional<NameId> loss;
  std::optional<NameId> grad_norm;
  std::vector<NameId> signals;
  std::optional<NameId> step;
  std::optional<NameId> epoch;
  std::optional<NameId> rank;
  /// In console output, how the lines with the training loss are built.
  std::optional<LineShape> shape;
  /// What the user is told, and gets from `LogReader::columns`.
  Columns columns;

  /// The loss, the gradient norm, then the signals.
  std::vector<std::optional<NameId>> values() const;
  /// The first of them that there is.
  NameId lead() const { return loss ? *loss : grad_norm ? *grad_norm : signals.front(); }
};

/// Throws InputError where there is nothing to choose, or several things.
Choice choose_columns(const Survey& survey, Format format, const ReadOptions& options,
                      Context& context);

/// "loss/rank3".
std::string rank_column(const std::string& signal, int rank);

}  // namespace spikeguard::logs
