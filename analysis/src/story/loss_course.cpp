// How a run's loss went, and whether it ended badly.

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "story/parts.hpp"

namespace spikeguard::analysis {

// Of the medians of short stretches, since one batch's loss says little.
LossCourse course_of_loss(const Series& series, const std::vector<std::size_t>& rows) {
  if (series.signals.empty() || series.signals.front().name != loss_name) return {};
  const Column& loss = series.signals.front().values;
  std::vector<std::size_t> finite;
  std::vector<std::size_t> not_finite_at_end;
  for (const std::size_t row : rows) {
    if (!loss[row]) continue;
    if (std::isfinite(*loss[row])) not_finite_at_end.clear();
    (std::isfinite(*loss[row]) ? finite : not_finite_at_end).push_back(row);
  }
  LossCourse course;
  if (not_finite_at_end.size() > (finite.empty() ? 0 : 1)) {
    course.not_finite_from = series.steps[not_finite_at_end.front()];
  }
  if (finite.empty()) {
    if (course.not_finite_from) course.text = "Its loss was never finite.";
    return course;
  }

  const std::size_t stretch = std::clamp<std::size_t>(finite.size() / 20, 1, 256);
  const auto median_before = [&](std::size_t end) {
    std::vector<double> values;
    for (std::size_t i = end - stretch; i < end; ++i) values.push_back(*loss[finite[i]]);
    std::ranges::nth_element(values, values.begin() + (std::ssize(values) / 2));
    return values[values.size() / 2];
  };
  const double start = *loss[finite.front()];
  // What comes right before the first NaN may be the whole of an explosion.
  const double last = course.not_finite_from ? *loss[finite.back()] : median_before(finite.size());
  double best = last;
  std::size_t best_row = finite.back();
  for (std::size_t end = stretch; end < finite.size(); end += stretch) {
    const double median = median_before(end);
    if (median >= best) continue;
    best = median;
    best_row = finite[end - 1 - (stretch / 2)];
  }
  const double scale = std::max(start - best, std::abs(best));
  course.has_risen =
      course.not_finite_from ? last - best > scale : stretch >= 4 && last - best > 0.25 * scale;
  course.text =
      fmt::format("Its loss went from {} to about {}", short_number(start), short_number(last));
  if (course.not_finite_from) {
    course.text +=
        fmt::format(", and was never finite from {} {} on", series.unit(), *course.not_finite_from);
  }
  if (course.has_risen) {
    course.text += fmt::format(", but had been as low as {} around {} {}", short_number(best),
                               series.unit(), series.steps[best_row]);
  }
  course.text += '.';
  return course;
}

bool has_ended_worse(const Series& series) {
  return course_of_loss(series, histories_of(series).kept).has_ended_worse();
}

}  // namespace spikeguard::analysis
