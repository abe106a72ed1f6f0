#include "analysis/log_reader.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <ostream>
#include <utility>

#include "logs/choice.hpp"
#include "logs/formats.hpp"
#include "logs/rows.hpp"
#include "logs/series.hpp"

namespace spikeguard::logs {
namespace {

std::string as_csv(const Row& row) {
  std::string line = fmt::to_string(row.step);
  const auto append = [&](const std::optional<double>& value) {
    line += ',';
    // The sign of a NaN means nothing, and not every reader takes "-nan".
    if (value) line += std::isnan(*value) ? "nan" : fmt::to_string(*value);
  };
  append(row.loss);
  append(row.grad_norm);
  std::ranges::for_each(row.signals, append);
  return line;
}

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
    const std::size_t digest = std::hash<std::string>()(as_csv(row));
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
  std::vector<std::size_t> digests_;
  std::size_t read_ = 0;
  bool went_back_ = false;
};

}  // namespace

struct LogReader::Impl {
  static constexpr int waits_for_rest_of_row = 10;

  Impl(std::filesystem::path file, ReadOptions options)
      : path(std::move(file)),
        context{.options = options, .notes = Notes(name, std::move(options.on_note))} {}

  auto naming_the_log(auto work) {
    try {
      return work();
    } catch (const InputError& error) {
      context.notes.release();
      fail("{}: {}", name, error.what());
    }
  }

  void start() {
    source = open_log(path, context);
    Survey survey(context);
    while (!survey.complete()) {
      if (series.next(*source, record)) {
        survey.add(std::move(record));
      } else if (source->ended() || survey.enough_for_now()) {
        break;
      } else {
        context.wait();
      }
    }
    series.require_matches(survey);
    choice = choose_columns(survey, context);
    series.watch(choice, survey);
    if (choice.shape) filter.emplace(choice, survey, context);
    rows.emplace(choice, context);
    surveyed = std::move(survey.records);
    names_checked = context.names.size();
    announce();
  }

  void announce() {
    const Columns& columns = choice.columns;
    std::string text =
        fmt::format("Reading {} as {}: loss {}, gradient norm {}, step {}", name,
                    columns.own_log ? "spikeguard's own log" : info_of(context.format).in_words,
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
      if (late.meaning.held_out() || late.text == "train_loss") continue;
      if (late.meaning.grad_norm > 1 && !choice.grad_norm && context.options.grad_norm.empty()) {
        context.notes.warn("{} begins too late to be chosen; use --grad-norm", shown(late.text));
      } else if (late.meaning.loss == LossFit::plain && context.options.loss.empty() && !filter) {
        context.notes.warn("{} begins too late to be chosen; use --loss", shown(late.text));
      }
    }
  }

  bool next_record() {
    if (surveyed.empty()) return series.next(*source, record);
    record = std::move(surveyed.front());
    surveyed.pop_front();
    return true;
  }

  bool next(Row& row) {
    for (int waits = 0;;) {
      try {
        if (rows->take(row)) {
          if (context.follow == Follow::no || history.is_new(row)) return true;
        } else if (!source) {
          if (finished || !reopen()) return false;
        } else if (next_record()) {
          if (series.picks(record) && (!filter || filter->accept(record))) rows->add(record);
          point_out_late_columns();
        } else if (source->ended()) {
          finished = true;
          close();
        } else if (waits >= waits_for_rest_of_row && rows->holds_a_row()) {
          rows->flush();
        } else {
          if (!rows->holds_a_row()) history.reached_end();
          context.wait();
          ++waits;
        }
      } catch (const Rewritten&) {
        close();
      }
    }
  }

  void close() {
    rows->flush();
    source.reset();
  }

  // For a file that was written anew. False if the user stopped following while it was empty.
  bool reopen() {
    history.rewind();
    rows.emplace(choice, context);
    series.rewind();
    try {
      source = open_log(path, context);
    } catch (const InputError&) {
      if (context.follow == Follow::yes) throw;
    }
    return source != nullptr;
  }

  std::filesystem::path path;
  std::string name = path == "-" ? "standard input" : printable(path.string());
  Context context;
  std::unique_ptr<Source> source;
  Choice choice;
  SeriesPicker series{context};
  std::optional<LineFilter> filter;
  std::optional<RowAssembler> rows;
  std::deque<Record> surveyed;
  Record record;
  RowHistory history;
  std::size_t names_checked = 0;
  bool finished = false;
};

LogReader::LogReader(const std::filesystem::path& path, ReadOptions options)
    : impl_(std::make_unique<Impl>(path, std::move(options))) {
  while (!impl_->rows) {
    try {
      impl_->naming_the_log([&] { impl_->start(); });
    } catch (const Rewritten&) {
      impl_->source.reset();
    }
  }
}

LogReader::~LogReader() = default;

const Columns& LogReader::columns() const { return impl_->choice.columns; }

bool LogReader::next(Row& row) {
  return impl_->naming_the_log([&] { return impl_->next(row); });
}

void write_converted(LogReader& reader, std::ostream& out) {
  out << "step,loss,grad_norm";
  for (const std::string& signal : reader.columns().signals) out << ',' << csv_text(signal);
  out << '\n';
  for (Row row; out && reader.next(row);) out << as_csv(row) << '\n';
  if (!out.flush()) throw Error("cannot write the converted log");
}

}  // namespace spikeguard::logs
