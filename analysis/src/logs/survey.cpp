#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "logs/choice.hpp"

namespace spikeguard::logs {
namespace {

constexpr std::size_t losses_that_settle_it = 2000;
// A record takes about as much memory as this many values.
constexpr std::size_t room_of_a_record = 8;

enum class Match { none, ending, words, exact };

Match match_of(const std::string& name, const std::string& text) {
  if (name == text) return Match::exact;
  const auto have = words_of(name);
  const auto want = words_of(text);
  if (want.empty()) return Match::none;
  if (have == want) return Match::words;
  const bool ends_in_it =
      words_of(leaf_of(name)) == want || name.ends_with(" - " + text) || name.ends_with("/" + text);
  return ends_in_it ? Match::ending : Match::none;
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
    if (count++ > 0) {
      rises += value > last ? 1 : 0;
      falls += value < last ? 1 : 0;
    }
    last = value;
  }
};

}  // namespace

Survey::Survey(const Names& names, const ReadOptions& options)
    : names_(names), asked_(options.signals), loss_is_named_(!options.loss.empty()) {
  for (const std::string* name : {&options.loss, &options.grad_norm, &options.step}) {
    if (!name->empty() && *name != no_column) asked_.push_back(*name);
  }
  found_.resize(asked_.size());
}

void Survey::learn_new_names() {
  while (entries_.size() < names_.size()) {
    const Name& name = names_[entries_.size()];
    Entry& entry = entries_.emplace_back();
    for (std::size_t i = 0; i < asked_.size(); ++i) {
      if (match_of(name.text, asked_[i]) != Match::none) entry.answers.push_back(i);
    }
    const Meaning& meaning = name.meaning;
    entry.wanted = !entry.answers.empty() || meaning.anonymous ||
                   (meaning.measures() && !meaning.held_out()) ||
                   name.text.find("/rank") != std::string::npos;
    entry.leads = loss_is_named_ ? entry.wanted : meaning.training_loss() || meaning.anonymous;
    awaited_ += entry.wanted ? 1 : 0;
  }
}

void Survey::add(Record record) {
  learn_new_names();
  const bool validates = has_validation_loss(record, names_);
  bool wanted = std::ranges::any_of(record.texts,
                                    [&](const auto& text) { return entries_[text.name].wanted; });
  for (const Field& field : record.fields) {
    Entry& entry = entries_[field.name];
    Tally& tally = entry.tally;
    if (tally.count++ == 0) {
      tally.first = added_;
      awaited_ -= entry.wanted ? 1 : 0;
      for (const std::size_t answer : entry.answers) found_[answer] = true;
    }
    tally.last = added_;
    tally.beside_validation += validates ? 1 : 0;
    tally.stepwise += record.shape.stepwise() ? 1 : 0;
    tally.digest = mixed(tally.digest, field.value);
    if (entry.leads) most_losses_ = std::max(most_losses_, tally.count);
    wanted = wanted || entry.wanted;
  }
  ++added_;
  // Any column of spikeguard's own log may be a signal.
  if (!wanted && !names_.find(own_version_column)) return;
  room_used_ += room_of_a_record * (1 + record.texts.size()) + record.fields.size();
  records.push_back(std::move(record));
}

bool Survey::has_all_asked_for() const { return std::ranges::count(found_, false) == 0; }

bool Survey::complete() const {
  return room_used_ >= limits::surveyed_values ||
         (most_losses_ >= losses_that_settle_it && awaited_ == 0 && has_all_asked_for());
}

const Tally& Survey::operator[](NameId name) const {
  static const Tally unseen;
  return name < entries_.size() ? entries_[name].tally : unseen;
}

std::vector<NameId> Survey::seen() const {
  std::vector<NameId> seen;
  for (NameId name = 0; name < entries_.size(); ++name) {
    if (entries_[name].tally.count > 0) seen.push_back(name);
  }
  return seen;
}

std::vector<NameId> Survey::matching(const std::string& text) const {
  std::vector<NameId> found;
  Match best = Match::ending;
  for (const NameId name : seen()) {
    const Match match = match_of(names_[name].text, text);
    if (match > best) found.clear();
    best = std::max(best, match);
    if (match == best) found.push_back(name);
  }
  return found;
}

std::optional<NameId> choose_step(const std::vector<const Record*>& records, Context& context) {
  const Names& names = context.names;
  std::map<NameId, Course> courses;
  for (const Record* record : records) {
    for (const Field& field : record->fields) {
      if (names[field.name].meaning.step != StepFit::none) courses[field.name].add(field.value);
    }
  }
  std::optional<NameId> best;
  std::tuple<bool, StepFit, std::size_t> best_score;
  for (const auto& [name, course] : courses) {
    const StepFit fit = names[name].meaning.step;
    if (!course.whole || course.count == 0 || 2 * course.count < records.size()) continue;
    const std::size_t moves = course.count - 1;
    const bool advances = moves == 0 || (course.rises > 0 && course.rises >= course.falls);
    // A name that does not say "step" has to behave like one.
    const bool convinces = fit >= StepFit::batch ? course.rises + course.falls > 0 || moves == 0
                           : fit == StepFit::epoch
                               ? course.rises + course.falls == moves && advances
                               : 2 * course.rises >= moves && advances;
    const std::tuple score(advances, fit, course.rises);
    if (convinces && (!best || score > best_score)) {
      best = name;
      best_score = score;
    }
  }
  if (best && courses[*best].falls > 1 + courses[*best].rises) {
    context.notes.warn("order", shown(names[*best].text) +
                                    " mostly goes backwards, and each time counts as a restart. "
                                    "Sort the rows by step, oldest first");
  }
  return best;
}

}  // namespace spikeguard::logs
