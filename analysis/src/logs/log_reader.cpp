#include "analysis/log_reader.hpp"

#include <cmath>
#include <deque>
#include <iterator>
#include <ostream>
#include <utility>

#include <fmt/format.h>

#include "logs/choice.hpp"
#include "logs/formats.hpp"
#include "logs/rows.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

// Remembers the rows of a followed log. Loggers write a file anew to add a column or to go back
// to a checkpoint, and the rows that it still has must not be reported twice.
class RowHistory {
 public:
  // The file is about to be read again from its start.
  void rewind() { read_ = 0; }

  // There is nothing more in the file for now, so the rows not met again are gone.
  void reached_end() {
    if (read_ == digests_.size()) return;
    digests_.resize(read_);
    went_back_ = true;
  }

  // Marks the first new row after some were lost as a restart.
  bool is_new(Row& row) {
    std::uint64_t digest = mixed(0, static_cast<double>(row.step));
    for (const auto& value : {row.loss, row.grad_norm}) digest = mixed(digest, value.value_or(0));
    for (const auto& value : row.signals) digest = mixed(digest, value.value_or(0));
    if (read_ < digests_.size() && digests_[read_] == digest) {
      ++read_;
      return false;
    }
    reached_end();
    row.restart = row.restart || went_back_;
    went_back_ = false;
    digests_.push_back(digest);
    ++read_;
    return true;
  }

 private:
  std::vector<std::uint64_t> digests_;
  std::size_t read_ = 0;
  bool went_back_ = false;
};

void append_cell(fmt::memory_buffer& line, const std::optional<double>& value) {
  line.push_back(',');
  if (!value) return;
  // The sign of a NaN means nothing, and not every reader takes "-nan".
  fmt::format_to(std::back_inserter(line), "{}", std::isnan(*value) ? std::abs(*value) : *value);
}

}  // namespace

struct LogReader::Impl {
  static constexpr int waits_for_rest_of_row = 10;

  Impl(std::filesystem::path file, ReadOptions read_options)
      : path(std::move(file)),
        name(path == "-" ? "standard input" : printable(path.string())),
        options(std::move(read_options)),
        context{.notes = Notes(name, options.on_note),
                .follow = options.wait_for_more ? Follow::yes : Follow::no} {}

  template <class Work>
  auto naming_the_log(Work work) {
    try {
      return work();
    } catch (const InputError& error) {
      context.notes.release();
      throw InputError(fmt::format("{}: {}", name, error.what()));
    }
  }

  void wait() {
    if (context.follow == Follow::yes && !options.wait_for_more()) {
      context.follow = Follow::stopping;
    }
  }

  void open() {
    log = open_log(path, options, context, [this] { wait(); });
  }

  // A followed log cannot be surveyed for long. Its first lines may be of another kind than the
  // rest, or have only some of a step's values, except in a table.
  bool enough_for_now(const Survey& survey) const {
    const std::size_t fewest = log.format == Format::csv && !survey.awaits_values() ? 1 : 3;
    return survey.most_losses() >= fewest && survey.has_all_asked_for();
  }

  void start() {
    open();
    Survey survey(context.names, options);
    while (!survey.complete()) {
      if (Record record; log.source->next(record)) {
        survey.add(std::move(record));
      } else if (log.source->ended() || enough_for_now(survey)) {
        break;
      } else {
        wait();
      }
    }
    choice = choose_columns(survey, log.format, options, context);
    if (choice.shape) filter.emplace(choice, survey, options.loss.empty(), context);
    rows.emplace(choice, context);
    surveyed = std::move(survey.records);
    names_checked = context.names.size();
    announce();
  }

  void announce() {
    const Columns& columns = choice.columns;
    std::string text =
        fmt::format("Reading {} as {}: loss {}, gradient norm {}, step {}", name,
                    columns.own_log ? "spikeguard's own log" : name_of(log.format).in_words,
                    choice.loss ? shown(columns.loss) : "none",
                    choice.grad_norm ? shown(columns.grad_norm) : "none",
                    choice.step ? shown(columns.step) : "counted from 0");
    for (const NameId signal : choice.signals) {
      text += ", signal " + shown(context.names[signal].text);
    }
    if (columns.ranks > 0) text += fmt::format(", and the values of {} ranks", columns.ranks);
    context.notes.say(text);
    context.notes.release();
  }

  void point_out_late_columns() {
    for (; names_checked < context.names.size(); ++names_checked) {
      const Name& late = context.names[names_checked];
      const Meaning& meaning = late.meaning;
      const bool norm = meaning.grad_norm > 1 && !choice.grad_norm && options.grad_norm.empty();
      const bool loss = meaning.loss == LossFit::plain && options.loss.empty() && !filter;
      if (meaning.held_out() || (!norm && !loss) || late.text == "train_loss") continue;
      const char* flag = norm ? "--grad-norm" : "--loss";
      context.notes.warn(flag, fmt::format("{} begins too late to be chosen; {} reads it",
                                           shown(late.text), flag));
    }
  }

  bool next_record() {
    if (surveyed.empty()) return log.source->next(record);
    record = std::move(surveyed.front());
    surveyed.pop_front();
    return true;
  }

  bool next(Row& row) {
    for (int waits = 0;;) {
      if (rows->take(row)) {
        if (context.follow == Follow::no || history.is_new(row)) return true;
      } else if (finished) {
        return false;
      } else if (next_record()) {
        if (!filter || filter->accept(record)) rows->add(record);
        point_out_late_columns();
      } else if (log.source->ended()) {
        rows->flush();
        finished = true;
      } else if (waits >= waits_for_rest_of_row && rows->holds_a_row()) {
        rows->flush();
      } else {
        if (!rows->holds_a_row()) history.reached_end();
        wait();
        ++waits;
      }
    }
  }

  void read_again() {
    rows->flush();
    for (Row row; rows->take(row);) {
      if (history.is_new(row)) left_over.push_back(std::move(row));
    }
    history.rewind();
    rows.emplace(choice, context);
    log.source.reset();
  }

  bool next_across_rewrites(Row& row) {
    for (;;) {
      if (!left_over.empty()) {
        row = std::move(left_over.front());
        left_over.pop_front();
        return true;
      }
      try {
        if (!log.source && !reopen()) return false;
        return next(row);
      } catch (const Rewritten&) {
        read_again();
      }
    }
  }

  // False if the user stopped following while the file was still empty.
  bool reopen() {
    try {
      open();
    } catch (const InputError&) {
      if (context.follow == Follow::yes) throw;
    }
    return log.source != nullptr;
  }

  std::filesystem::path path;
  std::string name;
  ReadOptions options;
  Context context;
  OpenLog log;
  Choice choice;
  std::optional<LineFilter> filter;
  std::optional<RowAssembler> rows;
  std::deque<Record> surveyed;
  Record record;
  RowHistory history;
  std::deque<Row> left_over;
  std::size_t names_checked = 0;
  bool finished = false;
};

LogReader::LogReader(const std::filesystem::path& path, ReadOptions options)
    : impl_(std::make_unique<Impl>(path, std::move(options))) {
  while (!impl_->rows) {
    try {
      impl_->naming_the_log([&] { impl_->start(); });
    } catch (const Rewritten&) {
      impl_->log.source.reset();
    }
  }
}

LogReader::~LogReader() = default;

const Columns& LogReader::columns() const { return impl_->choice.columns; }

bool LogReader::next(Row& row) {
  return impl_->naming_the_log([&] { return impl_->next_across_rewrites(row); });
}

void write_converted(LogReader& reader, std::ostream& out) {
  out << "step,loss,grad_norm";
  for (const std::string& signal : reader.columns().signals) out << ',' << csv_text(signal);
  out << '\n';
  fmt::memory_buffer line;
  for (Row row; out && reader.next(row); line.clear()) {
    fmt::format_to(std::back_inserter(line), "{}", row.step);
    append_cell(line, row.loss);
    append_cell(line, row.grad_norm);
    for (const auto& value : row.signals) append_cell(line, value);
    line.push_back('\n');
    out.write(line.data(), static_cast<std::streamsize>(line.size()));
  }
  if (!out.flush()) throw Error("cannot write the converted log");
}

}  // namespace spikeguard::logs
