#include "spikeguard/anomaly.hpp"

#include <iostream>
#include <utility>

#include "probes/finder.hpp"

namespace spikeguard {

class DetectAnomaly::Impl {
 public:
  Impl(const torch::nn::Module& model, AnomalyOptions options)
      : finder(std::make_shared<probes::Finder>(model, std::move(options))), tap(finder) {}

  /// Shared, since an engine thread can still be in a node after `backward` has thrown.
  std::shared_ptr<probes::Finder> finder;
  probes::Tap tap;
};

DetectAnomaly::DetectAnomaly(const torch::nn::Module& model, AnomalyOptions options)
    : impl_(std::make_unique<Impl>(model, std::move(options))) {}

DetectAnomaly::~DetectAnomaly() {
  if (const auto finding = impl_->finder->unheard()) {
    std::cerr << "spikeguard: " << describe(*finding) << '\n';
  }
}

void DetectAnomaly::check_input(const c10::IValue& value, std::string_view key) {
  impl_->finder->check(value, std::string(key), Finding::Source::input);
}

void DetectAnomaly::check_output(const c10::IValue& value, std::string_view key) {
  impl_->finder->check(value, std::string(key), Finding::Source::output);
}

void DetectAnomaly::check_loss(const c10::IValue& loss) {
  impl_->finder->check(loss, "", Finding::Source::loss);
}

std::optional<Finding> DetectAnomaly::finding() const { return impl_->finder->finding(); }

}  // namespace spikeguard
