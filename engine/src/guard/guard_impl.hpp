#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "agree/exchange.hpp"
#include "decide/narrator.hpp"
#include "decide/progress.hpp"
#include "decide/sequence.hpp"
#include "guard/announcer.hpp"
#include "guard/gradient_check.hpp"
#include "record/shared_record.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// Takes one rank through a batch: measures, agrees with the other ranks, decides and moves on.
class Guard::Impl final : public Job {
 public:
  Impl(Communicator& given_communicator, GuardOptions given_options, Files& files);

  Verdict check(const Attempt& attempt, const Ruling& ruling);
  /// Of the next check. Empty if that has more to deal with than the batch's values.
  std::optional<detail::Forecast> foresee(const Gradients& gradients);
  void take_tally(const detail::Tally& tally);
  void forget_tally() {
    exchange.forget_tally();
    is_clipped_ = false;
  }
  Verdict pass_over();
  Verdict end_of_data();
  const Exclusions& exclusions() const { return record_.exclusions(); }
  SharedRecord& shared_record() { return record_; }
  void tell(std::string_view text) const { detail::report(communicator, options, text); }
  void sum_up() {
    if (const auto line = narrator_.sum_up()) tell(*line);
  }
  void end_epoch() {
    sum_up();
    own.forget();
    sequence.forget_retry();
    ++position.epoch;
    position.batch_in_epoch = 0;
  }

  Communicator& communicator;
  const GuardOptions options;
  Sequence sequence;
  Exchange exchange;
  RankDetectors own;
  Announcer announcer;
  Position position;
  std::optional<Progress> progress;
  std::vector<std::int64_t> restore_points;
  bool doubts_weights = false;
  bool announces_change = false;
  std::optional<std::string> drop_reason;
  std::function<std::optional<std::string>()> scan_state;

 private:
  std::span<RankDetectors> detectors() override { return {&own, 1}; }
  History history() const override { return {exclusions(), restore_points}; }
  bool only_watches() const override { return !detail::may_intervene(options); }
  std::optional<std::string> prepare_gradients(Verdict& verdict) override {
    if (only_watches()) return std::nullopt;
    return gradients_->prepare(verdict, own, exchange.sums());
  }
  void record(std::span<const ExclusionLine> lines) override { record_.append(lines); }

  Gathered agree(const Attempt& attempt, bool has_suspects);
  void let_pass(Verdict& verdict, const Attempt& attempt);
  void advance(Verdict& verdict, const Gathered& gathered);
  Verdict end_unevenly(const Gathered& gathered);

  SharedRecord record_;
  Narrator narrator_;
  // Those of the batch in hand.
  std::optional<GradientCheck> gradients_;
  bool is_clipped_ = false;
  std::int64_t steps_without_gradient_ = 0;
  bool has_had_gradient_ = false;
};

}  // namespace spikeguard
