#include "spikeguard/detector.hpp"

#include <cmath>
#include <limits>
#include <utility>
#include <variant>

#include <fmt/format.h>

#include "detector/adaptive_rule.hpp"
#include "detector/signal_scorer.hpp"
#include "spikeguard/detail/lightning_rule.hpp"
#include "spikeguard/detail/options.hpp"
#include "spikeguard/errors.hpp"

namespace spikeguard {
namespace {

constexpr int detector_state_version = 1;

std::variant<AdaptiveRule, LightningRule> make_rule(const DetectorOptions& options, int ranks) {
  validate(options);
  if (ranks < 1) throw InputError(fmt::format("ranks is {}, but must be at least 1", ranks));
  if (options.rule == Rule::lightning) return LightningRule(options);
  return AdaptiveRule(options, ranks);
}

Judgement not_judged(Mode mode) {
  return {.expected = std::numeric_limits<double>::quiet_NaN(),
          .limit = worse_direction(mode) * std::numeric_limits<double>::infinity()};
}

}  // namespace

struct Detector::Impl {
  Impl(const DetectorOptions& chosen, int rank_count)
      : options(chosen), ranks(rank_count), rule(make_rule(chosen, rank_count)) {}

  Json save() const;
  /// A new detector with these options and the saved state. Throws InputError.
  Impl loaded(const Json& state) const;

  DetectorOptions options;
  int ranks;
  std::variant<AdaptiveRule, LightningRule> rule;
};

Json Detector::Impl::save() const {
  const Json named = detector_options_to_json(options);
  Json state = {
      {"version", detector_state_version}, {"rule", named["rule"]}, {"mode", named["mode"]}};
  state.update(std::visit([](const auto& chosen) { return chosen.save(); }, rule));
  return state;
}

Detector::Impl Detector::Impl::loaded(const Json& state) const {
  try {
    const Fields fields(state);
    fields.version(detector_state_version);
    const Json named = {{"rule", fields.text("rule")}, {"mode", fields.text("mode")}};
    DetectorOptions saved;
    read_detector_options(Fields(named), saved);

    // What another rule or direction has learnt is of no use, but damage is still refused.
    const bool usable = saved.rule == options.rule && saved.mode == options.mode;
    Impl read(usable ? options : saved, ranks);
    std::visit([&fields](auto& chosen) { chosen.load(fields); }, read.rule);
    return usable ? read : Impl(options, ranks);
  } catch (const InputError& error) {
    throw InputError(fmt::format("the detector's saved state cannot be used: {}", error.what()));
  }
}

Detector::Detector(const DetectorOptions& options, int ranks)
    : impl_(std::make_unique<Impl>(options, ranks)) {}
Detector::Detector(const Detector& other) : impl_(std::make_unique<Impl>(*other.impl_)) {}
Detector::Detector(Detector&& other) noexcept = default;
Detector& Detector::operator=(Detector&& other) noexcept = default;
Detector::~Detector() = default;

Detector& Detector::operator=(const Detector& other) {
  if (this != &other) impl_ = std::make_unique<Impl>(*other.impl_);
  return *this;
}

Judgement Detector::judge(double value) const {
  return std::visit([value](const auto& rule) { return rule.judge(value); }, impl_->rule);
}

Judgement Detector::update(double value) {
  return std::visit([value](auto& rule) { return rule.update(value); }, impl_->rule);
}

const DetectorOptions& Detector::options() const { return impl_->options; }

std::string Detector::save() const { return dump_json(impl_->save()); }

void Detector::load(std::string_view state) {
  *impl_ = impl_->loaded(parse_json(state, "the detector's saved state"));
}

bool Detector::operator==(const Detector& other) const {
  return options() == other.options() && impl_->ranks == other.impl_->ranks &&
         impl_->save() == other.impl_->save();
}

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
  const Judgement shared = mean && judges_mean() ? mean_.update(*mean) : Judgement();
  if (!judges_own()) return;
  if (own) own_.update(*own);
  if (shared.event == EventKind::level_shift)
    std::get<AdaptiveRule>(own_.impl_->rule).start_again();
  if (shared.event == EventKind::drift) std::get<AdaptiveRule>(own_.impl_->rule).accept_drift();
}

void SignalScorer::start_again() {
  if (!judges_mean()) return;
  for (Detector* each : {&own_, &mean_}) std::get<AdaptiveRule>(each->impl_->rule).start_again();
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
