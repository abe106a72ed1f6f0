#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "analysis/story.hpp"

// The parts of a story: loss_course.cpp reads the log, returns.cpp and episodes.cpp the record,
// next_steps.cpp advises, and story.cpp tells of the ending and puts them together.

namespace spikeguard::analysis {

struct LossCourse {
  std::string text;
  /// It has ended far above its best.
  bool has_risen = false;
  /// It was not finite from this batch to the end.
  std::optional<std::int64_t> not_finite_from;

  bool has_ended_worse() const { return has_risen || not_finite_from; }
};

LossCourse course_of_loss(const Series& series, const std::vector<std::size_t>& rows);
/// The decisions on record, and then the events that only the log has.
std::vector<Episode> episodes_of_run(const Series& series, const Histories& histories);
/// Those of them in which the run went back.
std::vector<Episode> episodes_of_returns(const Series& series);
/// `story` has all else by now.
std::vector<NextStep> next_steps_of_run(const Series& series, const Story& story,
                                        const LossCourse& course);
std::vector<NextStep> next_steps_of_log(const Series& series, const Story& story,
                                        const LossCourse& course, std::string_view read_flags);

std::string_view cause_in_words(Cause cause);
/// "At batch 7, ...", and where else the like happened.
std::string first_and_others(const OwnRun& run, Event first, BatchSet batches);
/// A sentence on a row's probe, which ran `data`. Empty if there was none.
std::string probe_in(const Series& series, std::size_t row, std::string_view data);
/// "14 steps and 3 batches of 24 samples", or "14 steps and no samples".
std::string name_cost(const Cost& cost, const DataOrder& order);
/// "batch 7", or "batches 3-5, 12".
std::string name_batches(const BatchSet& batches);
/// Capitalised, with a full stop. It must not begin with a user's name.
std::string sentence(std::string text);
/// With blanks between those that are not empty.
std::string joined(const std::vector<std::string>& sentences);
/// The highest learning rate that the schedule asked for; 0 if that was not logged.
double scheduled_peak(const OwnRun& run);

}  // namespace spikeguard::analysis
