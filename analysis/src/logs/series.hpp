#pragma once

#include <map>

#include "logs/choice.hpp"

namespace spikeguard::logs {

/// A file may hold several series: runs, ranks, or kinds of line. This reads the one that `--where`
/// picks, and throws InputError with a list of the choices wherever two would be read as one.
class SeriesPicker {
 public:
  explicit SeriesPicker(Context& context);

  /// `Source::next`, for the picked records.
  bool next(Source& source, Record& record);
  bool picks(const Record& record) const;
  void require_matches(const Survey& survey) const;
  /// Looks for several series in the survey, and from now on in what `next` reads.
  void watch(const Choice& choice, const Survey& survey);
  /// The file is about to be read again from its start.
  void rewind() { splits_.clear(); }

 private:
  using Place = std::pair<double, double>;  ///< the epoch, then the step

  /// How some rows advance.
  struct Progress {
    std::size_t steps = 0;     ///< rows that got further than all before them
    std::size_t setbacks = 0;  ///< rows that got no further than the one before
    std::size_t values = 0;    ///< losses and gradient norms on lines that are built as usual
    std::optional<Place> last, furthest, early;

    void add(Place place);
  };

  /// The rows that have a name, grouped by its value.
  struct Split {
    Progress all;
    std::map<std::string, Progress> groups;
    const Progress* latest = nullptr;
    std::size_t rows = 0;
    std::size_t switches = 0;
    bool began_alike = true;  ///< each group went back to where the log began
  };

  std::optional<Place> place_of(const Record& record) const;
  bool add(const Record& record);
  bool separates(const Name& name, const Split& split) const;
  std::optional<NameId> find_split() const;
  [[noreturn]] void ask(NameId name) const;

  Context& context_;
  std::map<std::string, std::string> where_;
  const Choice* choice_ = nullptr;
  std::map<NameId, Split> splits_;
};

}  // namespace spikeguard::logs
