#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log_reader.hpp"
#include "logs/input.hpp"
#include "logs/names.hpp"
#include "logs/text.hpp"

namespace spikeguard::logs {

enum class Format { csv, jsonl, json, tensorboard, console, pattern };

/// What the readers of one log share.
struct Context {
  ReadOptions options;
  Notes notes;
  Follow follow = options.wait_for_more ? Follow::yes : Follow::no;
  Format format = Format::csv;
  Names names;

  /// For a followed log that has nothing new.
  void wait() {
    if (follow == Follow::yes && !options.wait_for_more()) follow = Follow::stopping;
  }
};

struct Field {
  NameId name;
  double value;
};

/// The build of a console line. A trainer prints every step alike, so a loss on a line of another
/// build is a summary, a setting or prose.
struct LineShape {
  bool named_step = false;
  bool step_last = false;  ///< the step comes after the loss
  bool counter = false;    ///< it has an unnamed "50/200"
  bool bar = false;        ///< a progress bar, which is drawn many times over

  bool stepwise() const { return named_step || counter; }
  bool printed_step() const { return stepwise() && !bar; }
  /// Other output may have run into a line and added a counter, but cannot have taken one away.
  bool fits(const LineShape& usual) const {
    return named_step == usual.named_step && step_last == usual.step_last && bar == usual.bar &&
           (counter == usual.counter || (counter && named_step));
  }
  auto operator<=>(const LineShape&) const = default;
};

/// The named numbers of one row, line, object or event, before any of them is chosen.
struct Record {
  struct Text {
    NameId name;
    std::string text;
  };

  std::vector<Field> fields;
  /// Text may tell series apart, and is an error if its column is chosen.
  std::vector<Text> texts;
  std::int64_t line = 0;  ///< 0 where the format has no lines
  LineShape shape;

  std::optional<double> find(std::optional<NameId> name) const;
  /// Its text or its number under that name, as text.
  std::optional<std::string> label(std::optional<NameId> name) const;
  /// The same for every name that passes the test.
  std::vector<Text> labels(const std::function<bool(NameId)>& test) const;
  /// How many of its numbers have a name with this meaning.
  std::size_t count(const Names& names, bool (Meaning::*test)() const) const;
  /// The name that fits the step best, unless that is an epoch.
  std::optional<NameId> step_name(const Names& names) const;
};

/// Collects a record, and applies the rules that hold in every format.
class RecordBuilder {
 public:
  explicit RecordBuilder(Context& context) : context_(context) {}

  void add(NameId name, double value) { record_.fields.push_back({name, value}); }
  /// For a number that took `width` characters. If the file ends with it and it is narrower than
  /// all that came before, it was cut off and is left out.
  void add_written(NameId name, double value, std::size_t width, bool ends_file);
  /// A number, a word for a missing one, or a label such as "val".
  void add_cell(NameId name, std::string_view text, DecimalMark mark = DecimalMark::point,
                bool ends_file = false);
  void add_text(NameId name, std::string_view text);
  void set_phase(Phase phase) { phase_ = phase; }

  const Record& so_far() const { return record_; }
  /// Hands the record over and begins the next. False if it has no number.
  bool finish(Record& record, std::int64_t line);

 private:
  Context& context_;
  Record record_;
  Phase phase_ = Phase::unsaid;
  std::string metric_;
  std::map<NameId, std::string> run_;
};

/// For text in a column that was chosen.
[[noreturn]] void fail_on_cell(const Record& record, const Record::Text& text, const Names& names);
/// Whether two lines could be printing one loss to different numbers of digits.
bool same_when_rounded(double a, double b);

/// The name of a value that was logged in a phase: "loss" during validation is "val loss".
NameId name_in_phase(Names& names, NameId name, Phase phase);

/// The names of columns that have none, from the numbers in their first rows.
std::vector<std::string> positional_names(const std::vector<std::vector<double>>& rows);

}  // namespace spikeguard::logs
