#include "detector/signal_scorer.hpp"

#include <cmath>
#include <limits>
#include <utility>

#include "detector/detector_impl.hpp"
#include "spikeguard/detail/options.hpp"

namespace spikeguard {
namespace {

Judgement not_judged(Mode mode) {
  return {.expected = std::numeric_limits<double>::quiet_NaN(),
          .limit = worse_direction(mode) * std::numeric_limits<double>::infinity()};
}

}  // namespace

SignalScorer::SignalScorer(const DetectorOptions& options, int ranks)
    : ranks_(ranks), own_(options, ranks), mean_(options) {}

bool SignalScorer::judges_own() const { return ranks_ > 1 || !judges_mean(); }

bool SignalScorer::judges_mean() const { return mean_.options().rule == Rule::adaptive; }

Judgement SignalScorer::judge_own(double value) const {
  if (judges_own()) return own_.judge(value);
  return std::isfinite(value) ? not_judged(own_.options().mode) : mean_.judge(value);
}

Judgement SignalScorer::judge_mean(double mean) const {
  return judges_mean() ? mean_.judge(mean) : not_judged(mean_.options().mode);
}

void SignalScorer::learn(std::optional<double> own, std::optional<double> mean) {
  const auto shared = mean && judges_mean() ? mean_.update(*mean).event : std::nullopt;
  if (!judges_own()) return;
  if (own) own_.update(*own);
  if (shared == EventKind::level_shift) std::get<AdaptiveRule>(own_.impl_->rule).start_again();
  if (shared == EventKind::drift) std::get<AdaptiveRule>(own_.impl_->rule).accept_drift();
}

Json SignalScorer::save() const {
  return {{"own", own_.impl_->save()}, {"mean", mean_.impl_->save()}};
}

void SignalScorer::load(const Json& state, bool with_own) {
  const Fields fields(state);
  Detector::Impl mean = mean_.impl_->loaded(fields.at("mean"));
  *own_.impl_ =
      with_own ? own_.impl_->loaded(fields.at("own")) : Detector::Impl(own_.options(), ranks_);
  *mean_.impl_ = std::move(mean);
}

}  // namespace spikeguard
