#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include <fmt/ranges.h>

#include "logs/formats.hpp"
#include "logs/key_values.hpp"

namespace spikeguard::logs {
namespace {

// A progress bar has no line end, so whatever is printed next follows its closing bracket.
std::size_t end_of_bar(std::string_view line) {
  const std::size_t close = line.find(']', line.find('[', line.find("%|")));
  return close == line.npos ? line.size() : close + 1;
}

// A number before the count is the epoch in "Train: 3 [50/1000]", "[3/10][50/1000]" and "[3, 50]",
// and the rank in Slurm's "3: step 50". A large one is more likely that of a process.
void name_outer_number(std::string_view text, KeyValue& outer, KeyValue& inner) {
  static const Regex vague(R"(^$|(?i)(^| )(train|training|trn|e)$)");
  const char after = char_at(text, outer.end);
  if (!outer.whole || outer.value >= 1000 || after == '%' || !vague.is_in(outer.key)) return;
  const bool unnamed = inner.whole && inner.key.empty();
  if (unnamed && after == ',' && char_at(text, inner.end) == ']') inner.out_of = 0;
  if (unnamed ? !inner.out_of : meaning_of(inner.key).step == StepFit::none) return;
  outer.key = after == ':' ? "rank" : outer_count;
}

// The words of a line, less those that change from step to step.
std::string kind_of(std::string_view text) {
  static const Regex changing(
      R"((?i)^([^a-z]|nan|.\d{4})|^(inf|[ap]m|mon|tue|wed|thu|fri|sat|sun)$)"
      R"(|^(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)$)");
  auto words = pieces_of(text, " \t[]()<>{}|='\":,");
  std::erase_if(words, [](std::string_view word) { return changing.is_in(word); });
  return fmt::to_string(fmt::join(words, " "));
}

class ConsoleSource final : public LineSource {
 public:
  using LineSource::LineSource;

  bool next(Record& record) override {
    for (std::string_view line; ready_.empty() && lines_.next(line);) read_line(line);
    if (ready_.empty() && lines_.ended()) release_bar();
    if (ready_.empty()) return false;
    record = std::move(ready_.front());
    ready_.pop_front();
    return true;
  }

 private:
  // What has been seen of the record that is being collected.
  struct Seen {
    std::optional<Field> step;
    std::optional<double> counter;
    bool epoch = false;
    bool loss = false;
    bool step_last = false;
    const KeyValue* count = nullptr;  // a "50/200" that counts batches
  };

  void read_line(std::string_view line) {
    static const Regex bar_marks(R"(%\||it \[|\[(==|=>|>\.|\.\.)|\xe2\x94\x81)");
    static const Regex rank_mark(R"((?i)\[(?:rank|default|gpu)(\d+)\]|,(\d+)\]<std)");
    if (!is_blank(line.front()) && line.front() != '|') heading_.reset();
    std::string rank, mpi_rank;
    RE2::PartialMatch({line.data(), line.size()}, rank_mark, &rank, &mpi_rank);
    for (line = with_header(line); !line.empty();) {
      const std::string_view part = line.substr(0, end_of_bar(line));
      line.remove_prefix(part.size());
      std::vector<KeyValue> pairs = find_key_values(part);
      builder_.add_cell(names_.id("rank"), rank + mpi_rank);
      const bool bar = !pairs.empty() && bar_marks.is_in(part);
      // What follows the next name after the loss is often printed only now and then.
      std::string_view kind = part;
      for (auto pair = pairs.begin(); pair != pairs.end(); ++pair) {
        if (pair + 1 != pairs.end()) name_outer_number(part, pair[0], pair[1]);
        if (seen_.loss && !pair->key.empty()) kind = kind.substr(0, pair->begin);
        add(*pair, part, bar, line.empty() && lines_.open_ended());
      }
      if (seen_.loss) builder_.add_text(names_.id(kind_of_line), kind_of(kind));
      finish(bar);
    }
  }

  // A row of numbers takes its names from the last row of as many words, set in columns. Either
  // may end in a colon and a progress bar.
  std::string_view with_header(std::string_view line) {
    static const Regex numeric(R"(^-?(\d|nan$|inf$))");
    constexpr std::size_t most_columns = 64;
    const std::string_view columns = line.substr(0, line.find(": "));
    if (columns.find("  ") == line.npos && columns.find_first_of("\t|") == line.npos) return line;
    const auto cells = pieces_of(columns, " \t|");
    if (cells.size() < 2 || cells.size() > most_columns) return line;
    std::vector<std::string>& header = headers_[cells.size()];
    const auto is_number = [](std::string_view cell) { return numeric.is_in(cell); };
    const bool is_header = is_letter(cells[0][0]) && std::ranges::none_of(cells, is_number);
    if (is_header) header.assign(cells.begin(), cells.end());
    if (header.empty() || !std::ranges::all_of(cells, is_number)) return line;
    row_.clear();
    auto name = header.begin();
    for (const std::string_view cell : cells) row_ += fmt::format("{}={}|", *name++, cell);
    return row_.append(line.substr(columns.size()));
  }

  // Text that a model generated has endless words before numbers.
  std::optional<NameId> key_name(const std::string& key) {
    if (key.empty()) return std::nullopt;
    if (names_.size() < limits::names / 2 || names_.find(key)) return names_.id(key);
    const Meaning is = meaning_of(key);
    if (is.loss < LossFit::objective && is.grad_norm < 2 && is.step < StepFit::iteration) return {};
    return names_.id(key);
  }

  void add(const KeyValue& pair, std::string_view text, bool bar, bool open_ended) {
    std::optional<NameId> name = key_name(pair.key);
    if (name && !pair.word.empty()) return builder_.add_text(*name, pair.word);
    const Meaning meaning = name ? names_[*name].meaning : Meaning{};
    const bool placed = meaning.places();
    if (pair.out_of && (meaning.step == StepFit::batch || !placed)) seen_.count = &pair;
    if (pair.out_of ? !placed && meaning.loss <= LossFit::implied : leads_line(pair, text)) {
      if (!seen_.loss || (!seen_.counter && !seen_.step) || bar) seen_.counter = pair.value;
      return;
    }
    const std::string_view rest = text.substr(pair.end);
    if (!name || (meaning.measures() && rest.starts_with('%'))) return;
    if (open_ended && rest.size() <= 2 && lowered(rest).starts_with('e')) {
      return context_.notes.warn_cut_off();
    }
    if (placed) {
      name = names_.id(lowered(pair.key));
      note_place({*name, pair.value}, bar);
    } else if (meaning.loss != LossFit::none) {
      name = name_in_phase(names_, *name, pair.phase);
      seen_.loss = true;
    }
    builder_.add_written(*name, pair.value, pair.end - pair.begin, open_ended && rest.empty());
  }

  static bool leads_line(const KeyValue& pair, std::string_view text) {
    return pair.key.empty() && pair.begin < 16 && pair.value == std::floor(pair.value) &&
           text.find_first_not_of(" \t[(#") == pair.begin && char_at(text, pair.end) != '%';
  }

  void note_place(const Field& field, bool bar) {
    const Meaning& meaning = names_[field.name].meaning;
    if (meaning.step == StepFit::epoch) {
      seen_.epoch = true;
      epoch_ = field;
    }
    if (meaning.step <= StepFit::epoch || field.value != std::floor(field.value)) return;
    // Two lines that ran together.
    if (seen_.step && seen_.step->name == field.name && seen_.loss) finish(bar);
    if (seen_.step) return;
    seen_.step = field;
    seen_.step_last = seen_.loss;
  }

  void finish(bool bar) {
    const Seen seen = std::exchange(seen_, {});
    if (seen.step) heading_ = seen.step;
    if (seen.loss && seen.count != nullptr && !epoch_) add_lap(*seen.count);
    if (seen.counter) builder_.add(names_.id("counter"), *seen.counter);
    if (heading_ && !seen.step && !seen.counter) builder_.add(heading_->name, heading_->value);
    if (epoch_ && !seen.epoch) builder_.add(epoch_->name, epoch_->value);
    Record record;
    if (!builder_.finish(record, lines_.number())) return;
    record.shape = {.named_step = seen.step.has_value(),
                    .step_last = seen.step_last,
                    .counter = seen.counter.has_value(),
                    .bar = bar && seen.counter};
    if (!record.shape.bar || !seen.loss) return ready_.push_back(std::move(record));
    // A bar is drawn several times at one count, and only its last drawing has that step's values.
    const std::pair place(epoch_ ? epoch_->value : laps_, *seen.counter);
    if (std::exchange(bar_place_, place) != place) release_bar();
    bar_ = std::move(record);
  }

  // Where no epoch is printed, one begins when a count of batches starts over from near its total.
  void add_lap(const KeyValue& count) {
    const double before = std::exchange(last_count_, count.value);
    if (count.value < before && count.value <= stride_ && before + stride_ >= count.out_of) ++laps_;
    if (before >= 0) stride_ = std::max(stride_, count.value - before);
    builder_.add(names_.id("lap"), laps_);
  }

  void release_bar() {
    if (bar_) ready_.push_back(*std::exchange(bar_, std::nullopt));
  }

  Names& names_ = context_.names;
  Seen seen_;
  // The step of the line that the indented lines below it belong to.
  std::optional<Field> heading_;
  std::optional<Field> epoch_;
  double laps_ = 0;
  double last_count_ = -1;
  double stride_ = 0;
  std::map<std::size_t, std::vector<std::string>> headers_;
  std::string row_;
  std::optional<Record> bar_;
  std::pair<double, double> bar_place_;
  std::deque<Record> ready_;
};

}  // namespace

std::size_t count_console_losses(const std::vector<std::string>& lines) {
  const auto is_loss = [](const KeyValue& pair) { return meaning_of(pair.key).training_loss(); };
  return std::ranges::count_if(lines, [&](const std::string& line) {
    return std::ranges::any_of(find_key_values(line), is_loss);
  });
}

std::unique_ptr<Source> read_console(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<ConsoleSource>(std::move(input), context);
}

}  // namespace spikeguard::logs
