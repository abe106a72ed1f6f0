#include "logs/series.hpp"

#include <algorithm>
#include <cmath>

namespace spikeguard::logs {

SeriesPicker::SeriesPicker(Context& context) : context_(context) {
  for (const std::string& text : context.options.where) {
    if (text == "all") continue;
    const std::size_t equals = text.find('=');
    if (equals == text.npos) fail("--where takes NAME=VALUE or all, not {}", shown(text));
    const std::string value = text.substr(equals + 1);
    const auto number = cell_number(value);
    where_[text.substr(0, equals)] = number ? fmt::to_string(*number) : value;
  }
}

bool SeriesPicker::picks(const Record& record) const {
  return std::ranges::all_of(where_, [&](const auto& condition) {
    const auto label = record.label(context_.names.find(condition.first));
    // A gradient norm may have a line of its own, which names no series.
    if (!label) return record.count(context_.names, &Meaning::training_loss) == 0;
    return label == condition.second;
  });
}

void SeriesPicker::require_matches(const Survey& survey) const {
  for (const auto& [name, value] : where_) {
    const auto label = [id = context_.names.find(name)](auto& record) { return record.label(id); };
    if (std::ranges::count(survey.records, value, label) > 0) continue;
    fail(R"(no row has "{}={}"; omit --where to see the choices)", excerpt(name), excerpt(value));
  }
}

bool SeriesPicker::next(Source& source, Record& record) {
  std::optional<NameId> split;
  while (source.next(record)) {
    if (!picks(record)) continue;
    if (choice_ != nullptr && choice_->fits(record) && add(record) && !split) split = find_split();
    // Once there are two series, the rest of the file is read only to list them all.
    if (!split) return true;
  }
  if (split) ask(*split);
  return false;
}

void SeriesPicker::watch(const Choice& choice, const Survey& survey) {
  if (choice.columns.own_log || std::ranges::count(context_.options.where, "all") > 0) return;
  choice_ = &choice;
  // A few lines of another build are summaries, but many are a series.
  const auto& rows = survey[choice.lead()].records;
  const auto is_odd = [&](auto* row) { return !choice.fits(*row) && row->shape.printed_step(); };
  const bool many_odd = 3 * std::ranges::count_if(rows, is_odd) > std::ssize(rows) + 5;
  std::map<Place, double> losses;
  std::optional<bool> copies;
  for (const Record* row : rows) {
    if (!choice.fits(*row) && !(many_odd && is_odd(row))) continue;
    add(*row);
    const auto place = place_of(*row);
    const double loss = *row->find(choice.lead());
    if (!place || losses.try_emplace(*place, loss).second) continue;
    copies = copies != false && same_when_rounded(losses[*place], loss);
  }
  const auto split = find_split();
  if (!split) return;
  if (!choice.shape || copies != true) ask(*split);
  // Kinds of line that print the same losses leave nothing to ask, so the fullest is read.
  const auto values = [](const auto& group) { return group.second.values; };
  const auto fullest = std::ranges::max_element(splits_[*split].groups, {}, values);
  const std::string& name = context_.names[*split].text;
  where_[name] = fullest->first;
  context_.notes.warn("read only {}, which other lines repeat", shown(name + "=" + where_[name]));
  rewind();
}

void SeriesPicker::Progress::add(Place place) {
  // Runs with other batch sizes or logging intervals begin within so many rows of each other.
  constexpr std::size_t early_rows = 10;
  setbacks += std::exchange(last, place) >= place ? 1 : 0;
  if (furthest >= place) return;
  furthest = place;
  if (++steps <= early_rows) early = place;
}

std::optional<SeriesPicker::Place> SeriesPicker::place_of(const Record& record) const {
  // Another kind of line may have another word for the step.
  const auto step =
      record.find(record.find(choice_->clock) ? choice_->clock : record.step_name(context_.names));
  const double epoch = std::floor(record.find(choice_->epoch).value_or(0));
  if (!step || std::isnan(*step + epoch)) return std::nullopt;
  return Place(epoch, *step);
}

// Returns whether the record could have revealed another series.
bool SeriesPicker::add(const Record& record) {
  if (!record.find(choice_->lead())) return false;
  const auto place = place_of(record);
  const bool usual = choice_->fits(record) && record.find(choice_->clock);
  const std::size_t values = usual ? record.count(context_.names, &Meaning::measures) : 0;
  const auto could_split = [&](NameId name) {
    const Name& its = context_.names[name];
    if (its.text == outer_count) return name != choice_->epoch;
    return its.meaning.step == StepFit::none && !its.meaning.measures() && name != choice_->lead();
  };
  bool telling = false;
  for (const auto& [name, label] : record.labels(could_split)) {
    Split& split = splits_[name];
    if (split.groups.size() > limits::series) continue;
    const auto [entry, is_new] = split.groups.try_emplace(label);
    Progress& group = entry->second;
    ++split.rows;
    split.switches += std::exchange(split.latest, &group) != &group ? 1 : 0;
    telling = telling || is_new || (place && split.all.furthest >= place && split.switches > 1);
    if (!place) continue;
    const bool back_at_start = place <= split.all.early && place < split.all.furthest;
    if (is_new && split.rows > 1 && !back_at_start) split.began_alike = false;
    split.all.add(*place);
    group.add(*place);
    group.values += values;
  }
  return telling;
}

bool SeriesPicker::separates(const Name& name, const Split& split) const {
  const std::size_t others = split.groups.size() - 1;
  const bool names_series = name.meaning.series != SeriesFit::none;
  if (others == 0 || (others >= limits::series && !names_series)) return false;
  std::size_t sum = 0, longest = 0, setbacks = 0;
  for (const auto& [value, group] : split.groups) {
    sum += group.steps;
    longest = std::max(longest, group.steps);
    setbacks += group.setbacks;
  }
  const std::size_t overlap = sum - split.all.steps;
  if (names_series) {
    const auto step = choice_->step ? context_.names[*choice_->step].meaning.step : StepFit::guess;
    if (overlap > 0 || step == StepFit::guess) return true;
    context_.notes.warn("{} changes while the steps go on, so it is one series", shown(name.text));
    return false;
  }
  // Under any other name, groups that follow each other must begin alike: a resumed run may have a
  // new host or job.
  const bool lasted = sum - split.latest->steps >= 2 * others;
  if (split.switches == others + 1) return split.began_alike && lasted;
  if (!split.all.last) return name.text == kind_of_line && 3 * split.switches > 2 * split.rows + 9;
  // Groups that take turns must lie along the longest, and each must advance steadily: any noisy
  // value splits rows that share a step.
  const bool along = 10 * overlap >= 9 * (sum - longest) && 2 * longest > split.all.steps;
  return along && overlap >= 2 * others && 10 * setbacks <= overlap;
}

std::optional<NameId> SeriesPicker::find_split() const {
  std::optional<NameId> found;
  std::pair<SeriesFit, std::size_t> best;
  for (const auto& [name, split] : splits_) {
    const std::pair score(context_.names[name].meaning.series, split.groups.size());
    if (score <= best || !separates(context_.names[name], split)) continue;
    best = score;
    found = name;
  }
  return found;
}

void SeriesPicker::ask(NameId name) const {
  const auto choice = [&](auto& group) { return context_.names[name].text + "=" + group.first; };
  fail("it holds several series. Choose one with --where, or read them as one with --where all:{}",
       listed(splits_.at(name).groups, choice));
}

}  // namespace spikeguard::logs
