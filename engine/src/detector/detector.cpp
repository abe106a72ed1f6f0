#include "spikeguard/detector.hpp"

#include <fmt/format.h>

#include "detector/detector_impl.hpp"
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

}  // namespace

Detector::Impl::Impl(const DetectorOptions& chosen, int rank_count)
    : options(chosen), ranks(rank_count), rule(make_rule(chosen, rank_count)) {}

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

}  // namespace spikeguard
