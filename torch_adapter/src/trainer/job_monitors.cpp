#include "trainer/job_monitors.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include <ATen/ops/scalar_tensor.h>

namespace spikeguard {
namespace {

// The value, a space and the module; empty for none.
std::string peak_to_text(const std::optional<ActivationPeak>& peak) {
  if (!peak) return {};
  std::array<char, 32> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), peak->value).ptr;
  return std::string(digits.begin(), end) + " " + peak->module;
}

std::optional<ActivationPeak> peak_from_text(std::string_view text) {
  const auto space = text.find(' ');
  if (space == std::string_view::npos) return std::nullopt;
  ActivationPeak peak{.module = std::string(text.substr(space + 1))};
  std::from_chars(&text.front(), &text[space], peak.value);
  return peak;
}

}  // namespace

void JobMonitors::watch(GuardedModel& model, const std::function<void()>& pass) {
  if (!monitors_.due(model.engine.position().step)) {
    pass();
    return;
  }
  {
    const Monitors::Watch watch(monitors_);
    pass();
  }
  for (const auto& [name, value] : report_.emplace(monitors_.report()).values) {
    if (!model.engine.options().signals.contains(name)) continue;
    model.observe(name, at::scalar_tensor(value, at::kDouble), 1);
  }
}

void JobMonitors::finish(GuardedModel& model, std::int64_t batch) {
  const auto mine = std::exchange(report_, std::nullopt);
  if (!mine) return;
  model.engine.meet();
  const auto peaks = model.communicator.all_gather(peak_to_text(mine->peak));
  const auto warnings = model.communicator.all_gather(mine->warning);
  std::optional<ActivationPeak> peak;
  std::size_t worst_rank = 0;
  for (std::size_t rank = 0; rank < peaks.size(); ++rank) {
    const auto each = peak_from_text(peaks[rank]);
    if (!each || (peak && each->value <= peak->value)) continue;
    peak = each;
    worst_rank = rank;
  }
  for (const auto& [name, value] : mine->values) {
    // A value that feeds a detector is in the row already, as the mean of the ranks.
    if (model.engine.options().signals.contains(name)) continue;
    model.run.log(name, name == "act_max" && peak ? peak->value : value);
  }
  keep_if_largest(peak);
  if (warnings[worst_rank].empty()) return;
  model.run.tell(c10::str("batch ", batch, ", rank ", worst_rank, ": ", warnings[worst_rank]));
}

std::string JobMonitors::save() const { return peak_to_text(largest_); }

// What led to a rollback stays the largest.
void JobMonitors::load(std::string_view state) { keep_if_largest(peak_from_text(state)); }

void JobMonitors::keep_if_largest(const std::optional<ActivationPeak>& peak) {
  if (peak && (!largest_ || peak->value > largest_->value)) largest_ = peak;
}

}  // namespace spikeguard
