#include "analysis/tune.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <map>
#include <set>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "analysis/exclusions.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/detail/text.hpp"
#include "tune/search.hpp"

namespace spikeguard::analysis {
namespace {

constexpr std::size_t fewest_steps = 10;

using Steps = std::set<std::int64_t>;

void check_request(std::span<const Series> logs, const TuneRequest& request) {
  const auto require = [](bool holds, std::string_view name, auto value, std::string_view rule) {
    if (!holds) throw InputError(fmt::format("{} is {}, but must be {}", name, value, rule));
  };
  if (logs.empty()) throw InputError("there is no log to tune on");
  require(request.max_alarms >= 0 && request.max_alarms <= 1e4, "max_alarms", request.max_alarms,
          "from 0 to 10000");
  require(request.ranks.value_or(1) >= 1, "ranks", request.ranks.value_or(1), "at least 1");
  require(request.threads >= 0 && request.threads <= 1024, "threads", request.threads,
          "from 0 to 1024");
  for (const BadSteps& bad : request.bad) {
    require(bad.log.value_or(0) < logs.size(), "the log of a bad step", bad.log.value_or(0),
            "one of those given");
  }
  for (const int window : request.windows) validate(DetectorOptions{.window = window});
  for (const double value : request.thresholds) validate(DetectorOptions{.threshold = value});
}

template <class T>
std::vector<T> values_to_try(const std::vector<T>& given, std::vector<T> values, T present) {
  if (!given.empty()) values = given;
  values.push_back(present);
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values;
}

void lay_out_settings(SignalTuning& signal, const TuneRequest& request,
                      const DetectorOptions& present) {
  const std::vector<int> windows =
      values_to_try(request.windows, {32, 64, 128, 256, 512, 1024, 2048}, present.window);
  const std::vector<double> thresholds = values_to_try(
      request.thresholds,
      {1, 1.5, 2,  2.5, 3,  3.25, 3.5, 3.75, 4,  4.25, 4.5, 4.75, 5,  5.5, 6,  6.5, 7,  7.5,
       8, 9,   10, 11,  12, 14,   16,  18,   20, 24,   28,  32,   40, 50,  64, 80,  100},
      present.threshold);
  for (const int window : windows) {
    for (const double threshold : thresholds) {
      if (window == present.window && threshold == present.threshold) {
        signal.before = signal.settings.size();
      }
      signal.settings.push_back({.window = window, .threshold = threshold});
    }
  }
}

// A rare spike far past the limit is much more likely a fault than a sample of the false alarms,
// and tuning it away would switch the guard off. The longer the log, the farther it has to be; and
// healthy gradient norms reach any height, given time.
void presume_faults(std::span<const Series> logs, std::span<const Replay> before,
                    std::span<const Steps> hard, KnownFaults& faults, Tuning& tuning) {
  const bool is_short = tuning.rows < 1000;
  const std::size_t most_presumed = 2 + (tuning.rows / 1000);
  const auto is_plain = [&](const Event& event) {
    return is_short ? severity(event) >= 1.5 : severity(event) >= 8 && event.signal == "loss";
  };
  std::vector<BadSteps> plain;
  for (std::size_t log = 0; log < logs.size(); ++log) {
    const Replay& replayed = before[log];
    for (const Incident& incident : replayed.incidents) {
      const auto events =
          std::span(replayed.events).subspan(incident.first, incident.last - incident.first + 1);
      if (std::ranges::any_of(events, [&](const LoggedEvent& logged) {
            return faults.is_healthy(log, logged.row) && is_plain(logged.event) &&
                   !hard[log].contains(logged.event.batch);
          })) {
        plain.push_back({log, replayed.steps_of(incident)});
        // A loss that stays high is lost progress, even if it is only reported.
        const auto is_trained_on = [](const LoggedEvent& logged) {
          const Event& event = logged.event;
          return event.action == Action::observe &&
                 (event.kind == EventKind::spike || event.signal != loss_name);
        };
        if (std::ranges::all_of(events, is_trained_on))
          plain.back().source = BadSteps::Source::ignored;
      }
    }
  }
  if (plain.size() > most_presumed) return;
  std::map<bool, std::vector<std::string>> places;
  for (const BadSteps& bad : plain) {
    faults.add(bad);
    places[bad.source == BadSteps::Source::ignored].push_back(name_steps(bad, logs));
  }
  for (const auto& [is_set_aside, names] : places) {
    tuning.warnings.push_back(fmt::format(
        "What happened at {} stands far out of the log, {}", fmt::join(names, " and at "),
        is_set_aside ? "but the guard would train on it, so it is set aside."
                     : "and is taken for a real fault. A log alone cannot tell a fault from hard "
                       "data; in a live run, the option recover can."));
  }
}

// The steps of a log whose values the default policy takes for hard data, and those flagged before
// it knew that: their loss is no more than a few times the highest of the others.
Steps hard_steps(const Series& log, const GuardOptions& options) {
  GuardOptions by_default = options;
  by_default.recover = false;
  for (const SignalSeries& signal : log.signals) {
    signal_options(by_default, signal.name).on_spike.reset();
  }
  const Replay replayed = replay(log, by_default);
  const auto size_at = [&](std::size_t row) {
    return std::abs(log.signals.front().values[row].value_or(0));
  };
  Steps steps;
  double highest = 0;
  for (const std::size_t row : replayed.recurring_rows) {
    steps.insert(log.steps[row]);
    highest = std::max(highest, size_at(row));
  }
  for (const LoggedEvent& logged : replayed.events) {
    if (logged.event.kind != EventKind::drift && size_at(logged.row) < 3 * highest) {
      steps.insert(log.steps[logged.row]);
    }
  }
  return steps;
}

// Hard data is no fault, even if a run skipped it. It is a false alarm only for a user whose
// `on_spike` acts on every spike.
void add_known_steps(std::span<const Series> logs, const TuneRequest& request,
                     std::span<const Steps> hard, KnownFaults& faults) {
  for (const BadSteps& bad : request.bad) {
    const bool was_skipped = bad.source == BadSteps::Source::skipped && bad.log;
    if (was_skipped && hard[*bad.log].contains(bad.steps.first)) continue;
    if (faults.add(bad) || bad.source != BadSteps::Source::user) continue;
    throw InputError(fmt::format("no value is logged at the bad {}", name_steps(bad, logs)));
  }
  for (std::size_t log = 0; log < logs.size() && !request.options.loss.on_spike; ++log) {
    for (const std::int64_t step : hard[log]) {
      faults.add({log, {step, step}, BadSteps::Source::ignored});
    }
  }
}

std::vector<Trial> prepare_trials(std::span<const Series> logs, const KnownFaults& faults,
                                  Tuning& tuning) {
  std::vector<std::string> names;
  for (const Series& log : logs) {
    for (const SignalSeries& signal : log.signals) {
      if (std::ranges::find(names, signal.name) == names.end()) names.push_back(signal.name);
    }
  }
  std::vector<Trial> trials;
  std::size_t most_steps = 0;
  for (const std::string& name : names) {
    if (signal_options(tuning.options, name).detector.rule != Rule::adaptive) {
      throw NothingToTune("Lightning's rule has no threshold to tune; leave that preset out");
    }
    Trial trial(logs, faults, name, tuning.ranks);
    const std::size_t steps = trial.fitted_steps() + trial.held_out_steps();
    most_steps = std::max(most_steps, steps);
    if (steps >= fewest_steps) {
      trials.push_back(std::move(trial));
    } else if (steps > 0) {
      tuning.warnings.push_back(
          fmt::format("{}: not tuned, with only {} healthy steps.", printable(name), steps));
    }
  }
  if (trials.empty()) {
    throw NothingToTune(
        fmt::format("too few healthy steps to tune on: {} of the {} logged, where the least is {}",
                    most_steps, tuning.rows, fewest_steps));
  }
  return trials;
}

// Runs `job(0)` to `job(count - 1)` on that many threads, or on all cores for 0. The first
// exception stops the rest and is rethrown.
void run_in_parallel(std::size_t count, int threads, const std::function<void(std::size_t)>& job,
                     const Progress& progress) {
  if (progress) progress(0, count);
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> done = 0;
  const auto work = [&](bool reports) {
    try {
      for (std::size_t index = next++; index < count; index = next++) {
        job(index);
        const std::size_t finished = ++done;
        if (reports && progress && finished < count) progress(finished, count);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  const std::size_t wanted =
      threads > 0 ? static_cast<std::size_t>(threads) : std::thread::hardware_concurrency();
  std::vector<std::future<void>> workers;
  for (std::size_t i = 1; i < std::min(wanted, count); ++i) {
    workers.push_back(std::async(std::launch::async, work, false));
  }
  work(true);
  for (std::future<void>& worker : workers) worker.get();
  if (progress) progress(count, count);
}

void try_settings(const std::vector<Trial>& trials, const TuneRequest& request, Tuning& tuning) {
  struct Job {
    const Trial* trial;
    DetectorOptions options;
    Setting* result;
  };
  std::vector<Job> jobs;
  tuning.signals.reserve(trials.size());
  for (const Trial& trial : trials) {
    SignalTuning& signal = tuning.signals.emplace_back(
        SignalTuning{.signal = trial.signal(),
                     .budget = request.max_alarms / static_cast<double>(trials.size()),
                     .fitted_steps = trial.fitted_steps(),
                     .held_out_steps = trial.held_out_steps()});
    DetectorOptions options = signal_options(tuning.options, signal.signal).detector;
    lay_out_settings(signal, request, options);
    for (Setting& setting : signal.settings) {
      options.window = setting.window;
      options.threshold = setting.threshold;
      jobs.push_back({&trial, options, &setting});
    }
  }
  const auto run = [&](std::size_t i) { *jobs[i].result = jobs[i].trial->run(jobs[i].options); };
  run_in_parallel(jobs.size(), request.threads, run, request.progress);
}

bool is_only_reported(const LoggedEvent& logged) {
  return logged.event.action == Action::observe && !logged.is_undecided;
}

bool costs_a_healthy_step(const std::string& signal, std::span<const Replay> replays,
                          const KnownFaults& faults) {
  for (std::size_t log = 0; log < replays.size(); ++log) {
    for (const LoggedEvent& logged : replays[log].events) {
      if (!is_only_reported(logged) && logged.event.signal == signal &&
          faults.is_healthy(log, logged.row))
        return true;
    }
  }
  return false;
}

// A fault needs only one signal that catches it. The others do not bend to it.
void choose_settings(std::span<const Replay> before, const KnownFaults& faults, Tuning& tuning) {
  for (SignalTuning& signal : tuning.signals) choose(signal, {});
  for (SignalTuning& signal : tuning.signals) {
    std::vector<bool> wanted(tuning.bad.size());
    for (std::size_t fault = 0; fault < tuning.bad.size(); ++fault) {
      wanted[fault] = signal.settings[signal.chosen].caught[fault] || !is_caught(tuning, fault);
    }
    choose(signal, wanted);
    // One report in a short log is no reason to make the guard blind.
    const Setting& present = signal.settings[signal.before];
    const Setting& chosen = signal.settings[signal.chosen];
    const double allowed = allowed_alarms(signal, signal.fitted_steps + signal.held_out_steps);
    const bool is_within_budget = signal.evidence == Evidence::too_short &&
                                  present.fitted_alarms + present.held_out_alarms <= allowed &&
                                  present.spike <= chosen.spike;
    if (signal.budget > 0 && (allowed < 1 || is_within_budget) && tuning.ranks == 1 &&
        std::ranges::equal(chosen.caught, present.caught, std::less_equal{}) &&
        !costs_a_healthy_step(signal.signal, before, faults)) {
      signal.chosen = signal.before;
      signal.evidence = Evidence::too_short;
    }
    DetectorOptions& options = signal_options(tuning.options, signal.signal).detector;
    options.window = signal.settings[signal.chosen].window;
    options.threshold = signal.settings[signal.chosen].threshold;
  }
}

void count_replayed_alarms(std::span<const Series> logs, const KnownFaults& faults,
                           Tuning& tuning) {
  for (std::size_t log = 0; log < logs.size(); ++log) {
    Replay replayed = replay(logs[log], tuning.options);
    std::erase_if(replayed.events,
                  [&](const LoggedEvent& logged) { return !faults.is_healthy(log, logged.row); });
    tuning.replayed_alarms += replayed.flagged_rows();
    std::erase_if(replayed.events, is_only_reported);
    tuning.replayed_actions += replayed.flagged_rows();
  }
}

}  // namespace

void add_excluded_as_bad(const Exclusions& exclusions, std::size_t log, TuneRequest& request) {
  GuardOptions options = request.options;
  // A level that is still there after a rollback comes from the data.
  BatchSet new_data;
  for (const RollbackLine* line : exclusions.rollbacks()) {
    const std::int64_t next = line->rollback.excluded.last + 1;
    if (line->event.kind != EventKind::level_shift || exclusions.skip_at(next) == nullptr) continue;
    const BatchRange settling{next, exclusions.trained_from(next) + recovery_rows};
    new_data.insert(settling);
    request.bad.push_back({log, settling, BadSteps::Source::ignored});
  }
  for (std::size_t i = 0; i < exclusions.lines().size(); ++i) {
    if (exclusions.is_superseded(i)) continue;
    const ExclusionLine& line = exclusions.lines()[i];
    if (const auto* finding = std::get_if<RecoveryLine>(&line)) {
      if (finding->kind == RecoveryLine::Kind::finding && finding->cause == Cause::data) {
        request.bad.push_back({log, {finding->batch, finding->batch}, BadSteps::Source::ignored});
      }
      continue;
    }
    if (std::holds_alternative<IncludeLine>(line)) {
      request.bad.push_back({log, range_of(line), BadSteps::Source::ignored});
    }
    const Event* event = std::holds_alternative<SkipLine>(line) ? event_of(line) : nullptr;
    if (event == nullptr || new_data.range_around(event->batch)) {
      for (const BatchRange range : exclusions.ranges_of(i)) {
        request.bad.push_back({log, range, BadSteps::Source::ignored});
      }
    } else if (severity(*event) * signal_options(options, event->signal).detector.threshold >=
               DetectorOptions{}.threshold) {
      request.bad.push_back({log, range_of(line), BadSteps::Source::skipped});
    }
  }
}

Tuning tune(std::span<const Series> logs, const TuneRequest& request) {
  check_request(logs, request);
  Tuning tuning{.options = request.options};
  std::vector<Replay> before;
  std::vector<Steps> hard;
  for (const Series& log : logs) {
    before.push_back(replay(log, request.options));
    hard.push_back(hard_steps(log, request.options));
    tuning.rows += log.rows();
    tuning.ranks = std::max(tuning.ranks, log.ranks());
  }
  tuning.ranks = request.ranks.value_or(tuning.ranks);

  KnownFaults faults(logs);
  add_known_steps(logs, request, hard, faults);
  if (request.max_alarms > 0) presume_faults(logs, before, hard, faults, tuning);
  tuning.bad = faults.faults();

  const std::vector<Trial> trials = prepare_trials(logs, faults, tuning);
  try_settings(trials, request, tuning);
  choose_settings(before, faults, tuning);
  count_replayed_alarms(logs, faults, tuning);
  warn_of_weak_choices(tuning, logs, faults, trials, before);
  return tuning;
}

}  // namespace spikeguard::analysis
