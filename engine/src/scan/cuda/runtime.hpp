#pragma once

// Owners for what the CUDA runtime hands out. Destructors ignore errors: at exit, the runtime may
// already be gone.

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <new>
#include <string>
#include <type_traits>

#include "spikeguard/errors.hpp"

namespace spikeguard::scanning {

inline void check_cuda(cudaError_t status, const char* task) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or the program's own next check would report it again.
  throw Error(std::string("CUDA could not ") + task + ": " + cudaGetErrorString(status));
}

/// Kernels that were captured would run only at a replay, and no result could come back.
inline void refuse_capture(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(stream, &status);
  if (error != cudaErrorStreamCaptureImplicit) check_cuda(error, "ask a stream about capture");
  if (error == cudaSuccess && status == cudaStreamCaptureStatusNone) return;
  cudaGetLastError();
  throw InputError(
      "the guard was called while a CUDA graph is being captured; capture the forward and backward "
      "pass alone, call the guard after each replay, and set gradients_in_place");
}

/// A function of the driver, which the runtime has loaded by now.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(function);
}

/// Makes a device the current one while it lives. It puts back the thread's context and not its
/// device: a new thread counts as being on device 0, and selecting that would take memory there.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : DeviceScope(device, std::nothrow) {
    check_cuda(status_, "select a tensor's device");
  }
  DeviceScope(int device, std::nothrow_t /*in_a_destructor*/) {
    static auto* const get_context = driver_function<int(void**)>("cuCtxGetCurrent");
    if (get_context == nullptr || get_context(&callers_) != 0) return;
    int current = -1;
    if (callers_ != nullptr) cudaGetDevice(&current);
    has_moved_ = current != device;
    status_ = has_moved_ ? cudaSetDevice(device) : cudaSuccess;
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    static auto* const set_context = driver_function<int(void*)>("cuCtxSetCurrent");
    if (has_moved_) set_context(callers_);
  }

 private:
  void* callers_ = nullptr;
  bool has_moved_ = false;
  cudaError_t status_ = cudaErrorInitializationError;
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
