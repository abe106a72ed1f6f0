#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "analysis/replay.hpp"
#include "spikeguard/detail/record.hpp"
#include "spikeguard/options.hpp"

namespace spikeguard::analysis {

/// Steps at which a run is known to have gone wrong. They are to be caught, and are no false
/// alarms.
struct BadSteps {
  /// Which of the logs; empty for each that has those steps.
  std::optional<std::size_t> log;
  BatchRange steps;
  enum class Source {
    user,     ///< the log must have them, and the run needs some steps to recover
    skipped,  ///< a guard refused the batch, so it did no harm
    ignored,  ///< excluded for another reason: no false alarms, but nothing to catch either
  } source = Source::user;
};

struct TuneRequest {
  /// Everything but the windows and thresholds is kept from these.
  GuardOptions options;
  /// False alarms per 10,000 steps, which the signals share evenly.
  double max_alarms = 5;
  /// The rank count of the run to come; empty for that of the logs.
  std::optional<int> ranks;
  std::vector<BadSteps> bad;
  /// The values to try; empty for a built-in list. Those of `options` are tried too.
  std::vector<int> windows;
  std::vector<double> thresholds;
  /// 0 for all cores.
  int threads = 0;
  /// Called now and then on the calling thread.
  Progress progress;
};

/// One window and threshold, tried on one signal.
struct Setting {
  int window = 0;
  double threshold = 0;
  /// The smallest spike that it detects: the median distance from the expected value to the limit.
  double spike = 0;
  /// The same, as a share of the signal's median size.
  double spike_share = 0;
  /// False alarms in the fitted and in the held-out steps, scaled to the rank count.
  double fitted_alarms = 0;
  double held_out_alarms = 0;
  /// One for each of `Tuning::bad`.
  std::vector<bool> caught;
};

/// How much a choice can be trusted.
enum class Evidence {
  confirmed,    ///< it kept to the budget on the held-out steps too
  refitted,     ///< the first choice did not, so this one was fitted on all steps
  too_short,    ///< the budget allows less than one alarm in the held-out steps
  over_budget,  ///< no setting keeps to the budget; this one comes closest
};

struct SignalTuning {
  std::string signal;
  /// Its share of `max_alarms`.
  double budget = 0;
  std::size_t fitted_steps = 0;
  std::size_t held_out_steps = 0;
  /// By window, then threshold.
  std::vector<Setting> settings;
  /// Indices into `settings`: the choice, and the setting of `TuneRequest::options`.
  std::size_t chosen = 0;
  std::size_t before = 0;
  Evidence evidence = Evidence::too_short;
};

struct Tuning {
  /// The request's options, with the chosen windows and thresholds.
  GuardOptions options;
  int ranks = 1;
  std::vector<SignalTuning> signals;
  /// The request's bad steps in each log that has them, then any that were taken as bad.
  std::vector<BadSteps> bad;
  /// What `replay` finds with `options`: rows, and flagged rows that are no known fault.
  std::size_t rows = 0;
  std::size_t replayed_alarms = 0;
  /// Those of them at which the guard would do more than report.
  std::size_t replayed_actions = 0;
  /// Sentences for the user: what was assumed, and where the result is weak.
  std::vector<std::string> warnings;
};

/// The logs and options are sound, but leave nothing to search.
class NothingToTune : public InputError {
 public:
  using InputError::InputError;
};

/// Takes the batches that a run skipped for that log's real faults, unless only a threshold below
/// the default one in `request.options` flagged them. Those that an experiment or a person has
/// found sound are set aside.
void add_excluded_as_bad(const Exclusions& exclusions, std::size_t log, TuneRequest& request);

/// Finds, for each signal, the window and threshold that detect the smallest spike within the
/// budget; docs/tuning.md gives the method. The result does not depend on the number of threads.
/// Throws InputError for a bad request, and NothingToTune for too few values or Lightning's rule.
Tuning tune(std::span<const Series> logs, const TuneRequest& request);

/// The object that `tune --json` prints; docs/commands.md lists its fields.
Json tuning_json(const Tuning& tuning);
/// The options file for a tuning: the chosen windows and thresholds, and what else differs from the
/// defaults. Loading it leaves a program's other options alone.
std::string tuned_options_text(const Tuning& tuning);

/// Whether any signal got another setting than it had.
bool improves(const Tuning& tuning);
/// That in a sentence or two, with what was gained.
std::string tuning_verdict(const Tuning& tuning);
/// What the guard would do to the logs' healthy steps under the chosen settings.
std::string replayed_summary(const Tuning& tuning);

/// A few thresholds around the chosen one, the setting before, and each other window at its best.
Table trade_off_table(const SignalTuning& signal);

/// The choice for one signal and what backs it, in a few sentences. The name is left out.
std::string choice_summary(const SignalTuning& signal);

}  // namespace spikeguard::analysis
