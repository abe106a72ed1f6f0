#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "logs/choice.hpp"

namespace spikeguard::logs {
namespace {

constexpr std::size_t losses_that_settle_it = 2000;
// A record takes about as much memory as this many values, and a text as three.
constexpr std::size_t room_of_a_record = 8;

auto answered_by(const Name& name) {
  return [&name](const std::string& asked) { return match_of(name.text, asked) != Match::none; };
}

struct Course {
  std::size_t count = 0;
  std::size_t rises = 0;
  std::size_t falls = 0;
  bool whole = true;
  double last = 0;

  void add(double value) {
    if (std::isnan(value)) return;
    whole = whole && value == std::floor(value);
    if (count++ > 0 && value != last) ++(value > last ? rises : falls);
    last = value;
  }
};

}  // namespace

std::size_t Tally::beside(NameId other) const {
  return std::ranges::count_if(records, [&](auto* each) { return each->find(other).has_value(); });
}

bool Tally::overlaps(const Tally& other) const {
  return !records.empty() && !other.records.empty() &&
         records[0]->line <= other.records.back()->line &&
         records.back()->line >= other.records[0]->line;
}

Survey::Survey(const Context& context) : context_(context), asked_(context.options.signals) {
  const ReadOptions& options = context.options;
  for (const std::string& name : {options.loss, options.grad_norm, options.step}) {
    if (!name.empty() && name != no_column) asked_.push_back(name);
  }
  missing_ = asked_;
}

void Survey::learn_new_names() {
  while (tallies_.size() < context_.names.size()) {
    const Name& name = context_.names[tallies_.size()];
    const Meaning& is = name.meaning;
    Tally& tally = tallies_.emplace_back();
    tally.wanted = is.anonymous || (is.measures() && !is.held_out()) ||
                   name.text.find("/rank") != std::string::npos ||
                   std::ranges::any_of(asked_, answered_by(name));
    tally.leads = context_.options.loss.empty() ? is.training_loss() || is.anonymous : tally.wanted;
    awaited_ += tally.wanted ? 1 : 0;
  }
}

void Survey::add(Record record) {
  learn_new_names();
  for (const Field& field : record.fields) {
    Tally& tally = tallies_[field.name];
    if (tally.count++ == 0 && tally.wanted) {
      --awaited_;
      std::erase_if(missing_, answered_by(context_.names[field.name]));
    }
    if (tally.leads) most_losses_ = std::max(most_losses_, tally.count);
  }
  // Any column of spikeguard's own log may be a signal.
  const auto wanted = [&](NameId name) { return tallies_[name].wanted; };
  if (!context_.names.find(own_version_column) && record.labels(wanted).empty()) return;
  room_used_ += room_of_a_record + 3 * record.texts.size() + record.fields.size();
  const Record& kept = records.emplace_back(std::move(record));
  for (const Field& field : kept.fields) tallies_[field.name].records.push_back(&kept);
}

bool Survey::complete() const {
  return room_used_ >= limits::surveyed_values ||
         (most_losses_ >= losses_that_settle_it && awaited_ == 0 && missing_.empty());
}

// The first lines may be of another kind than the rest, or have only some of a step's values,
// except in a table.
bool Survey::enough_for_now() const {
  const std::size_t fewest = context_.format == Format::csv && awaited_ == 0 ? 1 : 3;
  return most_losses_ >= fewest && missing_.empty();
}

const Tally& Survey::operator[](NameId name) const {
  static const Tally unseen;
  return name < tallies_.size() ? tallies_[name] : unseen;
}

std::vector<NameId> Survey::seen() const {
  std::vector<NameId> seen;
  for (NameId name = 0; name < tallies_.size(); ++name) {
    if (tallies_[name].count > 0) seen.push_back(name);
  }
  return seen;
}

void choose_counts(const Survey& survey, Choice& choice, Context& context) {
  const bool find_step = context.options.step.empty() && !choice.columns.own_log;
  const Names& names = context.names;
  std::map<NameId, Course> courses;
  std::size_t rows = 0;
  for (const Record* record : survey[choice.lead()].records) {
    if (!choice.fits(*record)) continue;
    ++rows;
    for (const Field& field : record->fields) courses[field.name].add(field.value);
  }
  std::tuple<bool, StepFit, std::size_t> best_step;
  std::pair<bool, std::size_t> best_clock;
  for (const auto& [name, course] : courses) {
    const Meaning& is = names[name].meaning;
    if (course.count == 0) continue;
    const std::size_t moves = course.count - 1;
    const std::size_t changes = course.rises + course.falls;
    // An epoch lasts, while the number of a rank changes from line to line.
    const bool lasts = names[name].text != outer_count || 2 * changes <= moves;
    const bool fuller = !choice.epoch || course.count > courses[*choice.epoch].count;
    if (is.step == StepFit::epoch && lasts && fuller) choice.epoch = name;
    if (2 * course.count < rows) continue;
    // A count that has gone back or stood still shows more than the time of day does.
    const std::pair clock(course.rises < moves, course.rises);
    if (!is.measures() && course.rises > 1 + 2 * course.falls && clock > best_clock) {
      choice.clock = name;
      best_clock = clock;
    }
    const bool advances = moves == 0 || (course.rises > 0 && course.rises >= course.falls);
    // A name that does not say "step" has to behave like one.
    const bool convinces = is.step >= StepFit::batch   ? changes > 0 || moves == 0
                           : is.step == StepFit::epoch ? changes == moves && advances
                                                       : 2 * course.rises >= moves && advances;
    const std::tuple step(advances, is.step, course.rises);
    if (find_step && is.step != StepFit::none && course.whole && convinces && step > best_step) {
      choice.step = name;
      best_step = step;
    }
  }
  if (!choice.step) return;
  choice.clock = choice.step;
  if (find_step && courses[*choice.step].falls > 1 + courses[*choice.step].rises) {
    context.notes.warn(
        "{} mostly goes backwards, and each time counts as a restart. Sort the rows by step, "
        "oldest first",
        shown(names[*choice.step].text));
  }
}

}  // namespace spikeguard::logs
