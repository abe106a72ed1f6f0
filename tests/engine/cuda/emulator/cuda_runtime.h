#pragma once

// As much of CUDA as the scan uses, on the host, so that the shipped kernels and the code that
// launches them can be tested with no GPU. It shows their logic, not that a device runs them.
//
// Work runs as late as CUDA allows: only when the host waits for it. The threads of a block run
// one after another, the last first, which is enough where data only flows to lower threads.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <set>
#include <tuple>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's own names.
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define CUDART_VERSION 13000

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct dim3 {
  explicit dim3(unsigned size = 0) noexcept : x(size) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidDevice,
  cudaErrorUnknown,
  cudaErrorInitializationError,
  cudaErrorStreamCaptureImplicit,
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor };
enum { cudaEnableDefault, cudaStreamNonBlocking, cudaEventDisableTiming };
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned flags);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaMallocHost(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventDestroy(cudaEvent_t event);

namespace emulator {

/// What the host has asked of the devices. A wait counts only if there was work to wait for.
struct Traffic {
  int allocations = 0;
  int launches = 0;
  int uploads = 0;
  int downloads = 0;
  int waits = 0;
};
inline Traffic traffic;
/// The call that fails after this many more have passed; none if negative.
inline int calls_until_failure = -1;
inline bool is_capturing = false;
/// The devices that any thread has selected, or used without selecting one.
inline std::set<int> devices_with_a_context;

cudaError_t launch(std::function<void()> thread, dim3 grid, dim3 block, cudaStream_t stream);
std::uint64_t shuffle_down(std::uint64_t bits, unsigned distance);

}  // namespace emulator

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** addresses,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  const auto next = [&] { return *addresses++; };
  const std::tuple<Parameters...> arguments{*static_cast<Parameters*>(next())...};
  return emulator::launch([=] { std::apply(kernel, arguments); }, grid, block, stream);
}

template <class T>
T __shfl_down_sync(unsigned /*lanes*/, T value, unsigned distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle_down(bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint4 __ldg(const uint4* address) { return *address; }
inline void __syncthreads() {}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
