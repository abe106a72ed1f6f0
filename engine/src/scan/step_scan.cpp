#include "spikeguard/detail/step_scan.hpp"

#include <algorithm>
#include <vector>

#include "scan/list_scan.hpp"

namespace spikeguard::detail {

struct StepScan::Impl : scanning::ListScan {
  std::vector<TensorView> gradients;
  std::vector<TensorView> fetched;
  std::vector<GradientGroup> groups;
  scanning::TallyPlan plan;
  TensorView tallied_sums;
  Tally tally;
};

StepScan::StepScan() : impl_(std::make_unique<Impl>()) {}
StepScan::~StepScan() = default;

void StepScan::set_threads(int threads) { impl_->set_threads(threads); }

void StepScan::start(std::span<const TensorView> gradients, std::span<const GradientGroup> groups,
                     std::span<const TensorView> fetched) {
  Impl& scan = *impl_;
  std::size_t grouped = 0;
  for (const GradientGroup& group : groups) grouped += group.tensors;
  if (grouped != gradients.size()) throw InputError("each gradient must be in one group");
  scan.gradients.assign(gradients.begin(), gradients.end());
  scan.fetched.assign(fetched.begin(), fetched.end());
  scan.groups.assign(groups.begin(), groups.end());
  scan.tallied_sums = {};
  scan.start(gradients, fetched);
}

bool StepScan::add_up(const Forecast& forecast, std::span<const Term> terms,
                      std::size_t first_sample, const TensorView& sums) {
  Impl& scan = *impl_;
  if (sums.type != ScalarType::fp64 || sums.size != forecast.slots()) {
    throw InputError("the sums of a tally need one double for each slot");
  }
  const auto is_elsewhere = [&](const TensorView& view) {
    return view.size > 0 && (view.cuda_device != sums.cuda_device || view.stream != sums.stream);
  };
  if (std::ranges::any_of(scan.gradients, is_elsewhere) ||
      std::ranges::any_of(scan.fetched, is_elsewhere) ||
      scan.uses_cuda() != sums.cuda_device.has_value() ||
      scan.groups.size() > scanning::most_tallied_groups) {
    return false;
  }
  scanning::TallyPlan& plan = scan.plan = {.forecast = forecast,
                                           .group_count = scan.groups.size(),
                                           .terms = terms.size(),
                                           .first_sample = first_sample,
                                           .values = scan.values.size()};
  std::ranges::copy(scan.groups, plan.groups.begin());
  scan.tallied_sums = sums;
  auto* slots = static_cast<double*>(sums.data);
  if (!sums.cuda_device) {
    const scanning::DefaultFloatMode mode;
    scanning::add_up_tally(plan, terms.data(), scan.sums.data(), scan.values.data(), slots);
    return true;
  }
  // The device has no sum for an empty view or a repeat.
  auto row = scan.on_cuda.begin();
  std::size_t end = 0;
  for (GradientGroup& group : std::span(plan.groups).first(plan.group_count)) {
    end += group.tensors;
    const auto next = std::lower_bound(row, scan.on_cuda.end(), end);
    group.tensors = next - row;
    row = next;
  }
  scan.cuda().add_up(plan, terms, slots);
  return true;
}

void StepScan::judge(const TensorView& is_held) {
  Impl& scan = *impl_;
  const auto* sums = static_cast<const double*>(scan.tallied_sums.data);
  if (sums == nullptr || is_held.type != ScalarType::fp32 || is_held.size != 1 ||
      is_held.cuda_device != scan.tallied_sums.cuda_device) {
    throw InputError("a tally is judged after it was added up, into one float beside its sums");
  }
  auto* flag = static_cast<float*>(is_held.data);
  if (is_held.cuda_device) return scan.cuda().judge(scan.plan.forecast, sums, flag);
  scanning::judge_tally(scan.plan.forecast, sums, scan.tally);
  *flag = scan.tally.has_passed ? 0 : 1;
  if (scan.tally.clip_factor != 1) {
    scan.cpu.scale({scan.gradients, scan.on_cpu}, scan.tally.clip_factor);
  }
}

void StepScan::finish() {
  impl_->finish();
  if (impl_->tallied_sums.cuda_device) impl_->tally = impl_->cuda().tally();
}

ScanResult StepScan::result(Placement placement) const {
  const Impl& scan = *impl_;
  const scanning::DefaultFloatMode mode;
  const scanning::SquareSum total =
      scanning::sum_placement(scan.groups.data(), scan.groups.size(), scan.sums.data(), placement)
          .sum;
  ScanResult result{.norm = total.norm(), .non_finite = total.non_finite};
  std::size_t first = 0;
  for (const GradientGroup& group : scan.groups) {
    for (std::size_t i = first; i < first + group.tensors && group.placement == placement; ++i) {
      if (scan.sums[i].non_finite > 0 && !result.first_non_finite) result.first_non_finite = i;
    }
    first += group.tensors;
  }
  return result;
}

std::span<const double> StepScan::values() const { return impl_->values; }
const Tally& StepScan::tally() const { return impl_->tally; }

std::string describe_slow_path(std::string_view device_type) {
  const std::string device(device_type);
  std::string why = device == "cpu" ? "" : "spikeguard has kernels for the CPU and CUDA alone";
  if (device == "cuda") why = scanning::CudaScan::obstacle();
  if (why.empty()) why = "no kernel can take their layout or their stream";
  return "tensors on " + device + " are scanned by ordinary operators, which is slower, since " +
         why;
}

}  // namespace spikeguard::detail
