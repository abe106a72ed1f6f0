#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "scan/backends.hpp"
#include "scan/cuda/workspace.cuh"

namespace spikeguard::scanning {
namespace {

// Empty if the kernels can run on every visible device.
std::string find_obstacle() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "there is no NVIDIA driver";
  int devices = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&devices); status != cudaSuccess) {
    cudaGetLastError();
    return cudaGetErrorString(status);
  }
  for (int device = 0; device < devices; ++device) {
    int generation = 0;
    cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device);
    const std::string name = "device " + std::to_string(device);
    if (generation < 8) return name + " is older than sm_80";
    // Later devices run the PTX, which a driver older than the compiler cannot read.
    if (generation > 9 && driver < CUDART_VERSION) return name + " needs a newer driver";
  }
  return devices > 0 ? "" : "there is no device";
}

// What one call does on one stream of one device. A call seldom needs more than one.
class StreamJob {
 public:
  explicit StreamJob(int device) : device_(device) {}
  StreamJob(StreamJob&&) = default;
  ~StreamJob() {
    // Freeing memory on a thread with no context would make one on device 0.
    const DeviceScope scope(device_, std::nothrow);
    workspace_.reset();
  }

  bool takes(const TensorView& view) const {
    return *view.cuda_device == device_ && (table_.empty() || view.stream == stream_);
  }
  bool empty() const { return table_.empty(); }

  void clear() {
    table_.clear();
    places_.clear();
    tensors_ = chunks_ = values_ = 0;
  }

  // All tensors come before the first view that is fetched. `place` is where `finish_scan` stores
  // its result.
  void add(const TensorView& view, std::size_t index, std::size_t place, bool is_fetched) {
    const std::size_t element = element_bytes(view.type);
    if (reinterpret_cast<std::uintptr_t>(view.data) % element != 0) {
      throw InputError((is_fetched ? "scalar " : "tensor ") + std::to_string(index) +
                       " is in CUDA memory, so its address must be a multiple of " +
                       std::to_string(element));
    }
    stream_ = static_cast<cudaStream_t>(view.stream);
    table_.push_back({static_cast<char*>(view.data), view.size * element,
                      is_fetched ? values_ : chunks_, view.type});
    places_.push_back(place);
    if (is_fetched) {
      values_ += static_cast<unsigned>(view.size);
    } else {
      ++tensors_;
      chunks_ += table_.back().chunks();
    }
  }

  void start_scan() {
    const DeviceScope scope(device_);
    const TableRow* table = upload();
    const Results results = workspace_->on_device(tensors_);
    is_sent_ = false;
    if (chunks_ > 0) {
      launch(sum_chunks, chunks_, block_threads, table, tensors_, workspace_->chunk_sums());
    }
    launch(sum_rows, static_cast<unsigned>(table_.size()), block_threads, table, tensors_,
           workspace_->chunk_sums(), results.sums(), results.values());
    workspace_->mark_end();
    scanning_ = true;
  }

  void add_up(const TallyPlan& plan, std::span<const detail::Term> terms, double* sums) {
    const DeviceScope scope(device_);
    const Results results = workspace_->on_device(tensors_);
    launch(add_up_on_device, 1, 1, plan, workspace_->upload(terms), results.sums(),
           results.values(), sums);
    workspace_->mark_end();
  }

  void judge(const detail::Forecast& forecast, const double* sums, float* is_held) {
    const DeviceScope scope(device_);
    detail::Tally* tally = workspace_->on_device(tensors_).tally();
    launch(judge_on_device, 1, 1, forecast, sums, tally, is_held);
    send();
    if (chunks_ > 0 && forecast.may_pass && std::isfinite(forecast.max_norm)) {
      launch(clip_chunks, chunks_, block_threads, workspace_->upload(table_, stream_), tensors_,
             tally);
    }
    workspace_->mark_end();
  }

  void send() {
    if (is_sent_) return;
    const DeviceScope scope(device_);
    workspace_->send_results(Results::bytes(tensors_, values_));
    is_sent_ = true;
  }

  void finish_scan(std::span<SquareSum> sums, std::span<double> values) {
    const DeviceScope scope(device_);
    workspace_->await_results();
    scanning_ = false;
    const Results results = workspace_->on_host(tensors_);
    for (std::size_t row = 0; row < tensors_; ++row) sums[places_[row]] = results.sums()[row];
    for (std::size_t row = tensors_; row < table_.size(); ++row) {
      const TableRow& fetched = table_[row];
      std::copy_n(results.values() + fetched.first_chunk,
                  fetched.bytes / element_bytes(fetched.type), &values[places_[row]]);
    }
  }

  detail::Tally tally() const { return *workspace_->on_host(tensors_).tally(); }

  template <class... Rest>
  void change(void (*kernel)(const TableRow*, unsigned, Rest...), Rest... rest) {
    const DeviceScope scope(device_);
    launch(kernel, chunks_, block_threads, upload(), tensors_, rest...);
    workspace_->mark_end();
  }

 private:
  const TableRow* upload() {
    refuse_capture(stream_);
    // An exception left a scan behind. On another stream, it could overwrite the next results.
    if (std::exchange(scanning_, false)) {
      workspace_->wait();
      workspace_->await_results();
    }
    const Room room = workspace_ ? workspace_->room() : Room();
    if (table_.size() > room.rows || chunks_ > room.chunks || values_ > room.values) {
      workspace_ = std::make_unique<Workspace>(Room{
          std::max(table_.size(), room.rows / 2), std::max<std::size_t>(chunks_, room.chunks / 2),
          std::max<std::size_t>(values_, room.values / 2)});
    }
    return workspace_->upload(table_, stream_);
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
              std::type_identity_t<Parameters>... arguments) {
    void* addresses[] = {static_cast<void*>(&arguments)...};
    check_cuda(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), addresses, 0, stream_),
               "launch a kernel");
  }

  int device_;
  cudaStream_t stream_ = nullptr;
  std::vector<TableRow> table_;
  std::vector<std::size_t> places_;
  unsigned tensors_ = 0;
  unsigned chunks_ = 0;
  unsigned values_ = 0;
  bool scanning_ = false;
  bool is_sent_ = false;
  std::unique_ptr<Workspace> workspace_;
};

class KernelScan final : public CudaScan {
 public:
  void start(Selection tensors, Selection fetched) override {
    plan(tensors, fetched);
    for_each_job([](StreamJob& job) { job.start_scan(); });
  }

  void add_up(const TallyPlan& plan, std::span<const detail::Term> terms, double* sums) override {
    for_each_job([&](StreamJob& job) { job.add_up(plan, terms, sums); });
  }

  void judge(const detail::Forecast& forecast, const double* sums, float* is_held) override {
    for_each_job([&](StreamJob& job) { job.judge(forecast, sums, is_held); });
  }

  void finish(std::span<SquareSum> sums, std::span<double> values) override {
    for_each_job([](StreamJob& job) { job.send(); });
    for_each_job([&](StreamJob& job) { job.finish_scan(sums, values); });
  }

  detail::Tally tally() const override {
    return std::find_if_not(jobs_.begin(), jobs_.end(), std::mem_fn(&StreamJob::empty))->tally();
  }

  void zero_non_finite(Selection tensors) override {
    plan(tensors, {});
    for_each_job([](StreamJob& job) { job.change(zero_chunks); });
  }

  void scale(Selection tensors, double factor) override {
    plan(tensors, {});
    for_each_job([factor](StreamJob& job) { job.change(scale_chunks, factor); });
  }

 private:
  void plan(Selection tensors, Selection fetched) {
    for (StreamJob& job : jobs_) job.clear();
    for (const std::size_t i : tensors.indices) {
      job_for(tensors.views[i]).add(tensors.views[i], i, i, false);
    }
    std::size_t counted = 0;
    std::size_t place = 0;
    for (const std::size_t i : fetched.indices) {
      for (; counted < i; ++counted) place += fetched.views[counted].size;
      job_for(fetched.views[i]).add(fetched.views[i], i, place, true);
    }
  }

  // A device's jobs fill up in order, so the first that takes a view is its stream's, or is free.
  StreamJob& job_for(const TensorView& view) {
    const auto found = std::find_if(jobs_.begin(), jobs_.end(),
                                    [&](const StreamJob& job) { return job.takes(view); });
    return found != jobs_.end() ? *found : jobs_.emplace_back(*view.cuda_device);
  }

  template <class Visitor>
  void for_each_job(Visitor visit) {
    for (StreamJob& job : jobs_) {
      if (!job.empty()) visit(job);
    }
  }

  std::vector<StreamJob> jobs_;
};

}  // namespace

const std::string& CudaScan::obstacle() {
  static const std::string found = find_obstacle();
  return found;
}

std::unique_ptr<CudaScan> CudaScan::create() {
  if (!available()) throw InputError("cannot scan CUDA memory: " + obstacle());
  return std::make_unique<KernelScan>();
}

}  // namespace spikeguard::scanning
