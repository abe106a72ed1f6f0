#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "agree/exchange.hpp"
#include "decide/course.hpp"
#include "decide/progress.hpp"
#include "decide/sequence.hpp"
#include "guard/announcer.hpp"
#include "record/shared_record.hpp"
#include "spikeguard/guard.hpp"
#include "storage/files.hpp"

namespace spikeguard {

/// What the engine's other parts and its tests may do with a Guard.
struct GuardInternals {
  static std::unique_ptr<Guard> make(Communicator& communicator, GuardOptions options,
                                     Files& files);
  static Verdict check(Guard& guard, const Attempt& attempt, const Ruling& ruling);
  /// The next check's all-reduce may be made by a device, from this forecast.
  static std::optional<detail::Forecast> foresee(Guard& guard, const Gradients& gradients);
  static void take_tally(Guard& guard, const detail::Tally& tally);
  static Exchange& exchange(const Guard& guard);
  static const Findings& findings(const Guard& guard);
  /// Null without the option `recover`. It is saved and loaded with the guard's state.
  static Progress* progress(const Guard& guard);
  static SharedRecord& record(const Guard& guard);
  static Announcer& announcer(const Guard& guard);
  /// Changes nothing but the position.
  static void move_to(Guard& guard, const Position& position);
  /// Where the guard would scan the weights, it calls this instead, for the name of the first
  /// tensor of this rank's state that is not finite and should be.
  static void scan_state_with(Guard& guard, std::function<std::optional<std::string>()> scan);
  static const Course& course_of_loss(const Guard& guard);
  /// Has the next check scan the weights.
  static void doubt_weights(Guard& guard);
  /// Drops what was observed of a batch that will get no verdict.
  static void forget_batch(Guard& guard);
};

}  // namespace spikeguard
