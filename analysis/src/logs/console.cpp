#include <algorithm>
#include <cmath>
#include <deque>

#include "logs/formats.hpp"
#include "logs/key_values.hpp"

namespace spikeguard::logs {
namespace {

bool draws_bar(std::string_view text) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"%|", "it [", "[==", "[=>", "[>.", "[..", "\u2501"},
      [&](std::string_view mark) { return text.find(mark) != text.npos; });
}

// A progress bar has no line end, so whatever is printed next follows its closing bracket.
std::size_t end_of_bar(std::string_view line) {
  const std::size_t close = line.find(']', line.find('[', line.find("%|")));
  return close == line.npos ? line.size() : close + 1;
}

bool counts(const Meaning& meaning, double value) {
  return meaning.step > StepFit::epoch && value == std::floor(value);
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
  };

  void read_line(std::string_view line) {
    if (!is_blank(line.front()) && line.front() != '|') heading_.reset();
    while (!line.empty()) {
      const std::string_view part = line.substr(0, end_of_bar(line));
      line.remove_prefix(part.size());
      find_key_values(part, pairs_);
      const bool bar = !pairs_.empty() && draws_bar(part);
      for (const KeyValue& pair : pairs_) add(pair, part, bar, line.empty() && lines_.open_ended());
      finish(bar);
    }
  }

  // Text that a model generated has endless words before numbers.
  std::optional<NameId> key_name(const std::string& key) {
    if (key.empty()) return std::nullopt;
    if (const auto known = names_.find(key)) return known;
    if (names_.size() < limits::names / 2) return names_.id(key);
    const Meaning meaning = meaning_of(key);
    if (meaning.loss >= LossFit::objective || meaning.grad_norm > 1 ||
        meaning.step >= StepFit::iteration) {
      return names_.id(key);
    }
    return std::nullopt;
  }

  void add(const KeyValue& pair, std::string_view text, bool bar, bool open_ended) {
    std::optional<NameId> name = key_name(pair.key);
    const Meaning meaning = name ? names_[*name].meaning : Meaning{};
    const bool placed = meaning.step != StepFit::none;
    if (pair.out_of ? !placed && meaning.loss <= LossFit::implied : leads_line(pair, text)) {
      if (!seen_.loss || (!seen_.counter && !seen_.step) || bar) seen_.counter = pair.value;
      return;
    }
    const std::string_view rest = text.substr(pair.end);
    if (!name || (meaning.measures() && rest.starts_with('%'))) return;
    if (open_ended && rest.size() <= 2 && lowered(rest).starts_with('e')) {
      context_.notes.warn_cut_off();
      return;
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
    if (!counts(meaning, field.value)) return;
    // Two lines that ran together.
    if (seen_.step && seen_.step->name == field.name && seen_.loss) finish(bar);
    if (seen_.step) return;
    seen_.step = field;
    seen_.step_last = seen_.loss;
  }

  void finish(bool bar) {
    const Seen seen = std::exchange(seen_, {});
    if (seen.step) heading_ = seen.step;
    if (builder_.so_far().fields.empty()) return;
    if (seen.counter) builder_.add(names_.id("counter"), *seen.counter);
    if (heading_ && !seen.step && !seen.counter) builder_.add(heading_->name, heading_->value);
    if (epoch_ && !seen.epoch) builder_.add(epoch_->name, epoch_->value);
    Record record;
    builder_.finish(record, lines_.number());
    record.shape = {.named_step = seen.step.has_value(),
                    .step_last = seen.step_last,
                    .counter = seen.counter.has_value(),
                    .bar = bar && seen.counter};
    if (record.shape.bar && seen.loss) {
      hold_bar(std::move(record), {epoch_ ? epoch_->value : 0, *seen.counter});
    } else {
      ready_.push_back(std::move(record));
    }
  }

  // A bar is drawn several times at one count, and only its last drawing has that step's values.
  void hold_bar(Record record, std::pair<double, double> place) {
    if (place != bar_place_) release_bar();
    bar_ = std::move(record);
    bar_place_ = place;
  }

  void release_bar() {
    if (bar_) ready_.push_back(*std::exchange(bar_, std::nullopt));
  }

  Names& names_ = context_.names;
  std::vector<KeyValue> pairs_;
  Seen seen_;
  // The step of the line that the indented lines below it belong to.
  std::optional<Field> heading_;
  std::optional<Field> epoch_;
  std::optional<Record> bar_;
  std::pair<double, double> bar_place_;
  std::deque<Record> ready_;
};

}  // namespace

std::size_t count_console_losses(const std::vector<std::string>& lines) {
  std::vector<KeyValue> pairs;
  return std::ranges::count_if(lines, [&](const std::string& line) {
    find_key_values(line, pairs);
    return std::ranges::any_of(
        pairs, [](const KeyValue& pair) { return meaning_of(pair.key).training_loss(); });
  });
}

std::unique_ptr<Source> read_console(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<ConsoleSource>(std::move(input), context);
}

}  // namespace spikeguard::logs
