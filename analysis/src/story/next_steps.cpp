// What a person can do about a run's story.

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/format.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "story/parts.hpp"

namespace spikeguard::analysis {
namespace {

using Kind = RecoveryLine::Kind;

// Two digits, and never above the rate that was tried.
double rounded_down(double rate) {
  const double unit = std::pow(10.0, std::floor(std::log10(rate)) - 1);
  return std::floor((rate / unit) * (1 + 1e-9)) * unit;
}

std::string why_recover(const LossCourse& course, std::string_view unit) {
  if (course.not_finite_from && !course.has_risen) {
    return fmt::format(
        "The loss had not blown up before {} {}, so look at the data there or just before, or for "
        "an operation that makes a NaN. With the option recover, the guard finds the cause by "
        "experiment, and drops the samples that are to blame:",
        unit, *course.not_finite_from);
  }
  return "Unless the data or the loss changed by design, the likeliest cause of such an end is too "
         "high a learning rate. With the option recover, the guard finds that out by experiment, "
         "goes back and lowers the rate:";
}

class Adviser {
 public:
  Adviser(const Series& series, const Story& story)
      : series_(series),
        run_(*series.own),
        record_(run_.exclusions()),
        story_(story),
        path_(shell_path(run_.folder.empty() ? std::filesystem::path(series.name) : run_.folder)) {}

  std::vector<NextStep> advise(const LossCourse& course) {
    on_the_ending();
    on_a_vanished_rate();
    on_the_rate();
    on_recovering(course);
    on_hardware();
    on_samples();
    on_exclusions();
    return std::move(steps_);
  }

 private:
  void on_the_ending() {
    if (story_.ending == "going") {
      steps_.push_back({"To see its events as they come:", "spikeguard replay --follow " + path_});
    } else if (story_.ending == "stopped" || story_.ending == "killed" ||
               story_.ending == "failed") {
      steps_.push_back(
          {"To go on, run the same command again. It resumes from its newest checkpoint, if it has "
           "one, and repeats the decisions on record."});
    }
    if (!run_.acted() && !run_.notes.empty()) {
      steps_.push_back({"To see what the guard would have done:", "spikeguard replay " + path_});
    }
  }

  // A decay to 0 spends only its last few batches that low, and a warm-up its first few.
  void on_a_vanished_rate() {
    const double peak = scheduled_peak(run_);
    const auto count = static_cast<std::size_t>(
        std::ranges::count_if(run_[Aside::rate], [&](double rate) { return rate < 1e-6 * peak; }));
    if (count < 20 || 20 * count < series_.rows()) return;
    steps_.push_back({fmt::format(
        "The learning rate was next to 0 for {}, so check the schedule. The guard steps the "
        "schedulers that it is given after every batch. One that you step once an epoch belongs in "
        "extra_state, so that it goes back with the run.",
        counted(count, "batch", "batches"))});
  }

  void on_the_rate() {
    const RecoveryLine* lowest = nullptr;
    const RecoveryLine* last = nullptr;
    for (const Return& back : run_.all_returns) {
      last = run_.recovery_of(back);
      if (last != nullptr && last->cap && (lowest == nullptr || *last->cap < *lowest->cap)) {
        lowest = last;
      }
    }
    if (last != nullptr && last->cause == Cause::recipe) {
      steps_.push_back({joined(
          {lowest != nullptr
               ? fmt::format("A learning rate as low as {:.3g} did not help.", *lowest->cap)
               : "",
           fmt::format("Check the loss and the model{}, then run the same command again to go on "
                       "from the best state.",
                       last->layer.empty() ? "" : ", beginning at " + printable(last->layer))})});
      return;
    }
    if (lowest == nullptr) return;
    const double peak = scheduled_peak(run_);
    const std::string schedule =
        peak > 0 ? fmt::format(", where its schedule reaches {:.3g}", peak) : "";
    if (!record_.cap_at(max_batch)) {
      steps_.push_back({fmt::format(
          "The run needed a learning rate of at most {:.3g} until about batch {}, and the guard "
          "removed the cap later. A longer warm-up should spare the next run the detour.",
          *lowest->cap, lowest->event.batch)});
      return;
    }
    const double last_cap = *record_.cap_at(max_batch);
    steps_.push_back(
        {fmt::format("The run needed a learning rate of at most {:.3g}{}.{} To spare the next run "
                     "the detour, give it a new folder and this peak rate:",
                     *lowest->cap, schedule,
                     last_cap > *lowest->cap
                         ? fmt::format(" The guard later raised the cap to {:.3g}.", last_cap)
                         : ""),
         fmt::format("{}{:.2g}",
                     run_.is_of_the_example ? "--lr " : "lr=", rounded_down(*lowest->cap))});
  }

  void on_recovering(const LossCourse& course) {
    const bool gave_up = story_.ending == "raised" && !series_.steps.empty() &&
                         record_.skip_at(series_.steps.back()) == nullptr;
    if (!(course.has_ended_worse() || gave_up) || !run_.options || run_.options->recover) return;
    steps_.push_back({why_recover(course, series_.unit()),
                      run_.is_of_the_example ? "--recover" : "recover=True"});
  }

  void on_hardware() {
    std::set<std::string> hosts;
    for (const ExclusionLine& line : record_.lines()) {
      const auto* finding = std::get_if<RecoveryLine>(&line);
      if (finding == nullptr || finding->cause != Cause::hardware) continue;
      if (!finding->event.host.empty()) hosts.insert(finding->event.host);
    }
    if (hosts.empty()) return;
    std::string list;
    for (const std::string& host : hosts) list += (list.empty() ? "" : ",") + host;
    steps_.push_back({fmt::format("Have the hardware of {} checked. Under Slurm, this flag of "
                                  "sbatch keeps a job away from it:",
                                  excerpt(list, 200)),
                      "--exclude=" + shell_word(list)});
  }

  void on_samples() {
    if (record_.recoveries(Kind::samples).empty()) return;
    steps_.push_back({"To clean the dataset, list the dropped samples:",
                      fmt::format("spikeguard inspect {} --samples > dropped_samples.csv", path_)});
  }

  void on_exclusions() {
    BatchSet by_guard;
    for (const BatchRange range : record_.ranges()) by_guard.insert(range);
    for (const BatchRange range : record_.by_hand().ranges()) by_guard.erase(range);
    std::vector<BatchRange> ranges = by_guard.ranges();
    if (ranges.empty()) return;
    const bool is_cut = ranges.size() > most_named_ranges;
    if (is_cut) ranges.resize(most_named_ranges);
    steps_.push_back(
        {fmt::format("If you find the excluded batches sound, or have mended them, {}take {} back. "
                     "The next start then goes back and trains on them:",
                     story_.ending == "going" ? "stop the run and " : "",
                     is_cut ? "them, or these first ones," : "them"),
         fmt::format("spikeguard include {} {}", path_, name_ranges(ranges, " "))});
  }

  const Series& series_;
  const OwnRun& run_;
  const Exclusions& record_;
  const Story& story_;
  std::string path_;
  std::vector<NextStep> steps_;
};

}  // namespace

std::vector<NextStep> next_steps_of_run(const Series& series, const Story& story,
                                        const LossCourse& course) {
  return Adviser(series, story).advise(course);
}

std::vector<NextStep> next_steps_of_log(const Series& series, const Story& story,
                                        const LossCourse& course, std::string_view read_flags) {
  if (course.has_ended_worse()) return {{why_recover(course, series.unit()), "recover=True"}};
  if (story.episodes.empty() || series.name == "standard input") return {};
  return {{"If these were no real faults, find settings that let them pass:",
           fmt::format("spikeguard tune {}{}", shell_path(series.name), read_flags)}};
}

}  // namespace spikeguard::analysis
