#include "analysis/log_reader.hpp"

#include <deque>
#include <utility>

#include <fmt/format.h>

#include "logs/choice.hpp"
#include "logs/line_filter.hpp"
#include "logs/recognise.hpp"
#include "logs/row_history.hpp"
#include "logs/rows.hpp"
#include "logs/strings.hpp"
#include "logs/survey.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard::logs {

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
                    columns.own_log ? "spikeguard's own log"
                                    : formats[static_cast<std::size_t>(log.format)].in_words,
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

}  // namespace spikeguard::logs
