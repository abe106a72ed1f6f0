#pragma once

// Owners for what the CUDA runtime hands out. Destructors ignore errors: at exit, the runtime may
// already be gone.

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>

#include "spikeguard/errors.hpp"

namespace spikeguard::scanning {

inline void check_cuda(cudaError_t status, const char* task) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or the program's own next check would report it again.
  throw Error(std::string("CUDA could not ") + task + ": " + cudaGetErrorString(status));
}

/// Makes a device the current one while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check_cuda(cudaGetDevice(&callers_), "name the current device");
    if (device_ != callers_) check_cuda(cudaSetDevice(device_), "select a tensor's device");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (device_ != callers_) cudaSetDevice(callers_);
  }

 private:
  int device_;
  int callers_ = 0;
};

struct FreeOnDevice {
  void operator()(void* memory) const { cudaFree(memory); }
};
struct FreePinned {
  void operator()(void* memory) const { cudaFreeHost(memory); }
};
struct DestroyEvent {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};

template <class T>
using DeviceArray = std::unique_ptr<T[], FreeOnDevice>;
/// Host memory that the device can copy to and from while the host goes on.
template <class T>
using PinnedArray = std::unique_ptr<T[], FreePinned>;
using CudaEvent = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, DestroyEvent>;

template <class T>
DeviceArray<T> device_array(std::size_t size) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, size * sizeof(T)), "allocate the scan's working memory");
  return DeviceArray<T>(static_cast<T*>(memory));
}

template <class T>
PinnedArray<T> pinned_array(std::size_t size) {
  void* memory = nullptr;
  check_cuda(cudaMallocHost(&memory, size * sizeof(T)), "allocate pinned memory for the scan");
  return PinnedArray<T>(static_cast<T*>(memory));
}

inline CudaEvent make_cuda_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return CudaEvent(event);
}

}  // namespace spikeguard::scanning
