#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "scan/backends.hpp"
#include "scan/cuda/kernels.cuh"
#include "scan/cuda/runtime.hpp"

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

const std::string& obstacle() {
  static const std::string found = find_obstacle();
  return found;
}

/// The memory that the kernels use on one device, which must be current during every call.
///
/// Zeroing and scaling return before their kernel has read its table. So tables take turns in a
/// ring, and each has an event that says when the last work that needs it has ended.
class Workspace {
 public:
  /// Room for this many rows and chunks, and for some more.
  Workspace(std::size_t rows, std::size_t chunks)
      : most_rows_(std::bit_ceil(rows + spare)),
        most_chunks_(std::bit_ceil(chunks + spare)),
        host_tables_(pinned_array<TableRow>(ring * most_rows_)),
        device_tables_(device_array<TableRow>(ring * most_rows_)),
        chunk_sums_(device_array<SquareSum>(most_chunks_)),
        device_results_(device_array<SquareSum>(most_rows_)),
        host_results_(pinned_array<SquareSum>(most_rows_)) {
    for (CudaEvent& event : ended_) event = make_cuda_event();
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    for (const CudaEvent& event : ended_) cudaEventSynchronize(event.get());
  }

  std::size_t most_rows() const { return most_rows_; }
  std::size_t most_chunks() const { return most_chunks_; }
  SquareSum* chunk_sums() const { return chunk_sums_.get(); }
  SquareSum* device_results() const { return device_results_.get(); }
  SquareSum* host_results() const { return host_results_.get(); }

  /// The table as work on `stream` will find it. It is sent only if it is not there already.
  const TableRow* upload(std::span<const TableRow> table, cudaStream_t stream) {
    const bool is_there = stream == stream_ && table.size() <= rows_ &&
                          std::equal(table.begin(), table.end(), host_table());
    if (!is_there) {
      rows_ = 0;
      turn_ = (turn_ + 1) % ring;
      wait();  // Ended long ago, unless the ring has gone round with no scan.
      std::copy(table.begin(), table.end(), host_table());
      check_cuda(cudaMemcpyAsync(device_table(), host_table(), table.size_bytes(),
                                 cudaMemcpyHostToDevice, stream),
                 "send the list of tensors");
      stream_ = stream;
      rows_ = table.size();
    }
    return device_table();
  }

  /// Marks the end of the work that uses the last table...
  void mark_end() { check_cuda(cudaEventRecord(ended_[turn_].get(), stream_), "record an event"); }
  /// ...and waits for it.
  void wait() { check_cuda(cudaEventSynchronize(ended_[turn_].get()), "finish its queued work"); }

 private:
  static constexpr std::size_t ring = 8;
  static constexpr std::size_t spare = 256;

  TableRow* host_table() const { return host_tables_.get() + turn_ * most_rows_; }
  TableRow* device_table() const { return device_tables_.get() + turn_ * most_rows_; }

  std::size_t most_rows_;
  std::size_t most_chunks_;
  PinnedArray<TableRow> host_tables_;
  DeviceArray<TableRow> device_tables_;
  DeviceArray<SquareSum> chunk_sums_;
  DeviceArray<SquareSum> device_results_;
  PinnedArray<SquareSum> host_results_;
  std::array<CudaEvent, ring> ended_;
  // The last table.
  std::size_t turn_ = 0;
  std::size_t rows_ = 0;
  cudaStream_t stream_ = nullptr;
};

// What one call does on one stream of one device. A call seldom needs more than one.
class StreamJob {
 public:
  explicit StreamJob(int device) : device_(device) {}

  bool takes(const TensorView& view) const {
    return *view.cuda_device == device_ && (table_.empty() || view.stream == stream_);
  }
  bool empty() const { return table_.empty(); }

  void clear() {
    table_.clear();
    indices_.clear();
    tensors_ = 0;
    chunks_ = 0;
  }

  // All tensors come before the first scalar.
  void add(const TensorView& view, std::size_t index, bool is_scalar) {
    const std::size_t element = element_bytes(view.type);
    if (reinterpret_cast<std::uintptr_t>(view.data) % element != 0) {
      throw InputError((is_scalar ? "scalar " : "tensor ") + std::to_string(index) +
                       " is in CUDA memory, so its address must be a multiple of " +
                       std::to_string(element));
    }
    stream_ = static_cast<cudaStream_t>(view.stream);
    table_.push_back({static_cast<char*>(view.data), view.size * element, chunks_, view.type});
    indices_.push_back(index);
    if (is_scalar) return;
    ++tensors_;
    chunks_ += table_.back().chunks();
  }

  void start_scan() {
    const DeviceScope scope(device_);
    const TableRow* table = upload();
    Workspace& memory = *workspace_;
    if (chunks_ > 0) launch(sum_chunks, chunks_, table, tensors_, memory.chunk_sums());
    launch(sum_rows, static_cast<unsigned>(table_.size()), table, tensors_, memory.chunk_sums(),
           memory.device_results());
    check_cuda(cudaMemcpyAsync(memory.host_results(), memory.device_results(),
                               table_.size() * sizeof(SquareSum), cudaMemcpyDeviceToHost, stream_),
               "fetch the results of the scan");
    memory.mark_end();
    scanning_ = true;
  }

  void finish_scan(std::span<SquareSum> sums, std::span<double> scalars) {
    const DeviceScope scope(device_);
    scanning_ = false;
    workspace_->wait();
    const SquareSum* results = workspace_->host_results();
    for (std::size_t row = 0; row < table_.size(); ++row) {
      if (row < tensors_) {
        sums[indices_[row]] = results[row];
      } else {
        scalars[indices_[row]] = results[row].medium;
      }
    }
  }

  template <class... Rest>
  void change(void (*kernel)(const TableRow*, unsigned, Rest...), Rest... rest) {
    const DeviceScope scope(device_);
    launch(kernel, chunks_, upload(), tensors_, rest...);
    workspace_->mark_end();
  }

 private:
  const TableRow* upload() {
    // An exception left a scan behind. On another stream, it could overwrite the next results.
    if (std::exchange(scanning_, false)) workspace_->wait();

    const std::size_t rows = workspace_ ? workspace_->most_rows() : 0;
    const std::size_t chunks = workspace_ ? workspace_->most_chunks() : 0;
    if (table_.size() > rows || chunks_ > chunks) {
      workspace_ = std::make_unique<Workspace>(std::max(table_.size(), rows / 2),
                                               std::max<std::size_t>(chunks_, chunks / 2));
    }
    return workspace_->upload(table_, stream_);
  }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), unsigned blocks,
              std::type_identity_t<Parameters>... arguments) {
    void* addresses[] = {static_cast<void*>(&arguments)...};
    check_cuda(cudaLaunchKernel(kernel, dim3(blocks), dim3(block_threads), addresses, 0, stream_),
               "launch a kernel");
  }

  int device_;
  cudaStream_t stream_ = nullptr;
  std::vector<TableRow> table_;
  std::vector<std::size_t> indices_;
  unsigned tensors_ = 0;
  unsigned chunks_ = 0;
  bool scanning_ = false;
  std::unique_ptr<Workspace> workspace_;
};

class KernelScan final : public CudaScan {
 public:
  void start(Selection tensors, Selection scalars) override {
    plan(tensors, scalars);
    for_each_job([](StreamJob& job) { job.start_scan(); });
  }

  void finish(std::span<SquareSum> sums, std::span<double> scalars) override {
    for_each_job([&](StreamJob& job) { job.finish_scan(sums, scalars); });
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
  void plan(Selection tensors, Selection scalars) {
    for (StreamJob& job : jobs_) job.clear();
    for (const std::size_t i : tensors.indices) assign(tensors.views[i], i, false);
    for (const std::size_t i : scalars.indices) assign(scalars.views[i], i, true);
  }

  // A device's jobs fill up in order, so the first that takes a view is its stream's, or is free.
  void assign(const TensorView& view, std::size_t index, bool is_scalar) {
    const auto found = std::find_if(jobs_.begin(), jobs_.end(),
                                    [&](const StreamJob& job) { return job.takes(view); });
    StreamJob& job = found != jobs_.end() ? *found : jobs_.emplace_back(*view.cuda_device);
    job.add(view, index, is_scalar);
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

bool CudaScan::available() { return obstacle().empty(); }

std::unique_ptr<CudaScan> CudaScan::create() {
  if (!available()) throw InputError("cannot scan CUDA memory: " + obstacle());
  return std::make_unique<KernelScan>();
}

}  // namespace spikeguard::scanning
