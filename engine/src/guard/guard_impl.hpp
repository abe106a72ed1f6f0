#pragma once

#include <memory>
#include <vector>

#include "guard/assembly.hpp"
#include "guard/events.hpp"
#include "guard/policy.hpp"
#include "guard/scoreboard.hpp"
#include "guard/suspects.hpp"
#include "record/record.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

class GradientCheck;

class Guard::Impl {
 public:
  Impl(Communicator& given_communicator, GuardOptions given_options, Files& files);

  Verdict check(const Attempt& attempt);
  Verdict pass_over();
  Verdict end_of_data();
  void end_epoch();
  Verdict blank_verdict() const;
  void tell(std::string_view text) const;

  Communicator& communicator;
  const GuardOptions options;
  const std::vector<Signal> signals;
  Record record;
  Assembly assembly;
  Scoreboard board;
  Policy policy;
  Position position;
  std::vector<std::int64_t> restore_points;
  // The events that asked for a retry, until the second check of that batch.
  std::vector<Event> first_attempt;
  bool doubts_weights = false;

 private:
  Hearing agree(Ballot& ballot, GradientCheck& gradients, const Attempt& attempt);
  Verdict end_unevenly(const Hearing& hearing);
  void decide(Verdict& verdict) const;
  void add_overflowed_average(Verdict& verdict, std::string parameter) const;
  void put_on_record(const Verdict& verdict, const BatchScores& scores);
  void announce(const Verdict& verdict);
  void advance(Verdict& verdict, const Hearing& hearing);

  Suspects suspects_;
  std::int64_t steps_without_gradient_ = 0;
};

/// What the engine's other parts and its tests may do with a Guard.
struct GuardInternals {
  static std::unique_ptr<Guard> make(Communicator& communicator, GuardOptions options,
                                     Files& files) {
    return std::unique_ptr<Guard>(
        new Guard(std::make_unique<Guard::Impl>(communicator, std::move(options), files)));
  }
  /// Has the next check scan the weights.
  static void doubt_weights(Guard& guard) { guard.impl_->doubts_weights = true; }
};

}  // namespace spikeguard
