#pragma once

#include <cstring>
#include <memory>
#include <utility>

#include "engine/support/test_tensor.hpp"
#include "scan/cuda/runtime.hpp"

namespace spikeguard::testing {

/// A stream that does not wait for the default one, so that work on the wrong stream shows.
class TestStream {
 public:
  explicit TestStream(int device = 0) : device_(device) {
    const scanning::DeviceScope scope(device);
    scanning::check_cuda(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking),
                         "create a stream");
  }
  TestStream(const TestStream&) = delete;
  TestStream& operator=(const TestStream&) = delete;
  ~TestStream() { cudaStreamDestroy(handle_); }

  int device() const { return device_; }
  cudaStream_t handle() const { return handle_; }

 private:
  int device_;
  cudaStream_t handle_ = nullptr;
};

/// A copy of a TestTensor on a device, `offset` elements past an aligned address. NaNs lie on both
/// sides, so reading or zeroing too much shows. The copy is queued on the stream, not waited for.
class DeviceTensor {
 public:
  DeviceTensor(TestTensor values, const TestStream& stream, std::size_t offset = 0)
      : original(std::move(values)), stream_(&stream) {
    const scanning::DeviceScope scope(stream.device());
    const TensorView host = original.view();
    start_ = margin + offset * scanning::element_bytes(host.type);
    bytes_ = host.size * scanning::element_bytes(host.type);
    staged_ = scanning::pinned_array<char>(total());
    memory_ = scanning::device_array<char>(total());
    std::memset(staged_.get(), filler, total());
    std::memcpy(staged_.get() + start_, host.data, bytes_);
    copy(memory_.get(), staged_.get(), cudaMemcpyHostToDevice);
  }
  DeviceTensor(DeviceTensor&&) = default;
  ~DeviceTensor() {
    if (memory_) cudaStreamSynchronize(stream_->handle());
  }

  TensorView view() {
    return {memory_.get() + start_, original.size(), original.view().type, stream_->device(),
            stream_->handle()};
  }

  /// Waits for the stream. Whether it holds these values, and all around them is as it was.
  bool holds(const TestTensor& expected) {
    copy(staged_.get(), memory_.get(), cudaMemcpyDeviceToHost);
    scanning::check_cuda(cudaStreamSynchronize(stream_->handle()), "finish a test's work");
    for (std::size_t i = 0; i < total(); ++i) {
      if ((i < start_ || i >= start_ + bytes_) && staged_[i] != filler) return false;
    }
    TestTensor found = expected;
    std::memcpy(found.view().data, staged_.get() + start_, bytes_);
    return found.same_values(expected);
  }

  TestTensor original;

 private:
  static constexpr std::size_t margin = 64;
  static constexpr char filler = '\xff';

  std::size_t total() const { return start_ + bytes_ + margin; }
  void copy(char* to, const char* from, cudaMemcpyKind kind) const {
    scanning::check_cuda(cudaMemcpyAsync(to, from, total(), kind, stream_->handle()),
                         "copy a test's tensor");
  }

  const TestStream* stream_;
  std::size_t start_ = 0;
  std::size_t bytes_ = 0;
  scanning::PinnedArray<char> staged_;
  scanning::DeviceArray<char> memory_;
};

inline std::vector<TensorView> views_of(std::vector<DeviceTensor>& tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (DeviceTensor& tensor : tensors) views.push_back(tensor.view());
  return views;
}

}  // namespace spikeguard::testing
