#include "logs/step_choice.hpp"

#include <cmath>
#include <map>
#include <tuple>

#include "logs/strings.hpp"

namespace spikeguard::logs {
namespace {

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
