#include "guard/gradient_check.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include <fmt/format.h>

#include "spikeguard/detail/adapter.hpp"

namespace spikeguard {
namespace {

constexpr std::array all_placements{Placement::local, Placement::replicated, Placement::sharded};

// Up to three parameters, with their shares of the squared norm, until most of it is named.
void name_largest(std::vector<std::pair<std::string, double>> norms, RankReport& report) {
  double total = 0;
  for (const auto& [name, norm] : norms) total = std::hypot(total, norm);
  report.gradient_norm = total;
  if (total == 0 || !std::isfinite(total)) return;
  std::ranges::stable_sort(norms, std::greater{}, [](const auto& each) { return each.second; });
  double named = 0;
  for (std::size_t i = 0; i < std::min<std::size_t>(norms.size(), 3) && named < 0.8; ++i) {
    const double share = std::pow(norms[i].second / total, 2);
    named += share;
    report.largest_gradients +=
        fmt::format("{}{} ({:.0f}%)", i == 0 ? "" : ", ", norms[i].first, 100 * share);
  }
}

double factor_down_to(double limit, double norm) {
  return limit > 0 && norm > limit ? limit / norm : 1.0;
}

}  // namespace

std::optional<ScanResult>& GradientCheck::scan_of(Placement placement) {
  return scans_[static_cast<std::size_t>(placement)];
}

void GradientCheck::measure(RankDetectors& detectors, StepSums& sums, bool has_scaler) {
  if (gradients_ == nullptr) return;
  for (const Placement placement : all_placements) {
    const bool is_local = placement == Placement::local;
    const bool needed = options_.enabled || has_scaler || (options_.max_grad_norm && !is_local);
    if (!needed || !gradients_->has(placement)) continue;
    ScanResult& scan = scan_of(placement).emplace(gradients_->scan(placement));

    if (is_local && detectors.is_weightless(loss_signal)) {
      // A mean over no labels is 0/0, which must not reach the average.
      if (scan.non_finite > 0 && detail::may_intervene(options_))
        gradients_->zero_non_finite(placement);
      scan = {.norm = scan.norm};
    } else if (scan.non_finite > 0) {
      detectors.observe(grad_norm_signal, std::numeric_limits<double>::quiet_NaN(), 1);
    } else if (is_local) {
      detectors.observe(grad_norm_signal, scan.norm, 1);
    }
    if (placement == Placement::sharded) sums.add_averaged_norm(scan.norm);
    if (placement == Placement::replicated) sums.add_averaged_norm(scan.norm / std::sqrt(ranks_));
  }
}

std::optional<std::string> GradientCheck::non_finite_weight() {
  if (gradients_ == nullptr || !options_.enabled) return std::nullopt;
  return gradients_->non_finite_weight();
}

void GradientCheck::add_names(RankReport& report, bool spike) {
  if (gradients_ == nullptr) return;
  for (const Placement placement : all_placements) {
    const auto& scan = scan_of(placement);
    if (!scan || !scan->first_non_finite) continue;
    report.non_finite_gradient = gradients_->name(placement, *scan->first_non_finite);
    break;
  }
  if (spike) name_largest(gradients_->norms(), report);
}

void GradientCheck::scale(Placement placement, double factor) {
  if (factor == 1 || !gradients_->has(placement)) return;
  gradients_->scale(placement, factor);
  local_changed_ = local_changed_ || placement == Placement::local;
}

// Returns the factor for the gradients that were already averaged.
double GradientCheck::clip_spike(const RankDetectors& detectors, bool any_averaged) {
  const MeanScore& mean = detectors.means()[grad_norm_signal];
  const bool on_all_ranks = mean.judgement.event == EventKind::spike && mean.judgement.limit > 0;
  if (on_all_ranks && any_averaged) {
    const double factor = factor_down_to(mean.judgement.limit, *mean.value);
    for (const Placement placement : all_placements) scale(placement, factor);
    return factor;
  }
  // Each rank caps its own, so that one wild rank does not wipe out the others' gradients.
  double limit = on_all_ranks ? mean.judgement.limit : std::numeric_limits<double>::infinity();
  for (const Flag& flag : detectors.flags()) {
    if (flag.signal == grad_norm_signal && flag.judgement.event == EventKind::spike &&
        flag.judgement.limit > 0) {
      limit = std::min(limit, flag.judgement.limit);
    }
  }
  if (const auto& scan = scan_of(Placement::local)) {
    scale(Placement::local, factor_down_to(limit, scan->norm));
  }
  return 1;
}

std::optional<std::string> GradientCheck::prepare(Verdict& verdict, const RankDetectors& detectors,
                                                  const StepSums& sums) {
  if (gradients_ == nullptr) return std::nullopt;
  const auto any_action = [&](Action action) {
    return std::ranges::find(verdict.events, action, &Event::action) != verdict.events.end();
  };
  if (any_action(Action::zero)) {
    for (const Placement placement : all_placements) {
      auto& scan = scan_of(placement);
      if (!scan || scan->non_finite == 0) continue;
      gradients_->zero_non_finite(placement);
      scan = ScanResult{.norm = scan->norm};
    }
  }
  std::optional<double> norm = sums.averaged_norm();
  if (any_action(Action::clip)) {
    const double factor = clip_spike(detectors, norm.has_value());
    if (norm) *norm *= factor;
  }

  if (gradients_->has(Placement::local)) {
    if (ranks_ > 1) gradients_->average();
    // The norms of the ranks' gradients do not give the norm of their average.
    auto& scan = scan_of(Placement::local);
    const bool stale = ranks_ > 1 || local_changed_ || !scan;
    if (stale && (options_.enabled || options_.max_grad_norm)) {
      scan = gradients_->scan(Placement::local);
    }
    if (scan && scan->first_non_finite && detail::may_intervene(options_)) {
      return gradients_->name(Placement::local, *scan->first_non_finite);
    }
    if (scan) norm = std::hypot(norm.value_or(0), scan->norm);
  }
  if (!norm) return std::nullopt;
  verdict.grad_norm = *norm;
  if (options_.max_grad_norm && !is_clipped_) {
    const double factor = detail::clip_factor(*norm, *options_.max_grad_norm);
    for (const Placement placement : all_placements) scale(placement, factor);
  }
  return std::nullopt;
}

}  // namespace spikeguard
