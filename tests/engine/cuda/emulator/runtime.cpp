#include <array>
#include <deque>
#include <map>
#include <memory>
#include <new>
#include <vector>

#include "cuda_runtime.h"

struct EmulatedStream {
  int device = 0;
  std::deque<std::function<void()>> queue;
  std::size_t done = 0;

  std::size_t end() const { return done + queue.size(); }
  void run_until(std::size_t place) {
    if (done < place) ++emulator::traffic.waits;
    for (; done < place; ++done) {
      queue.front()();
      queue.pop_front();
    }
  }
};

struct EmulatedEvent {
  int device = 0;
  EmulatedStream* stream = nullptr;
  std::size_t place = 0;
};

namespace {

constexpr int device_count = 2;
constexpr int pinned = -1;
constexpr int pageable = -2;
constexpr unsigned warp_size = 32;
constexpr std::align_val_t alignment{256};

struct Allocation {
  std::size_t bytes = 0;
  int place = pageable;
};

// A context is the address of its device's number. A thread with none counts as on device 0.
std::array contexts{0, 1};
thread_local int* context = nullptr;

int current_device() {
  if (context == nullptr) context = contexts.data();
  emulator::devices_with_a_context.insert(*context);
  return *context;
}

int get_context(void** found) {
  *found = context;
  return 0;
}

int set_context(void* given) {
  context = static_cast<int*>(given);
  return 0;
}

std::map<const char*, Allocation> allocations;
// For each shuffle of a kernel, what each lane of the running warp gave to it.
std::vector<std::array<std::uint64_t, warp_size>> shuffles;
std::size_t next_shuffle = 0;

// The default streams come first. None is ever removed, since an event may outlive its stream.
std::deque<EmulatedStream>& streams() {
  static std::deque<EmulatedStream> all{{.device = 0}, {.device = 1}};
  return all;
}

bool fails() {
  if (emulator::calls_until_failure < 0) return false;
  return emulator::calls_until_failure-- == 0;
}

EmulatedStream& resolve(cudaStream_t stream) {
  return stream ? *stream : streams()[current_device()];
}

int place_of(const void* memory, std::size_t bytes) {
  const auto* first = static_cast<const char*>(memory);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin()) return pageable;
  --found;
  return first + bytes <= found->first + found->second.bytes ? found->second.place : pageable;
}

cudaError_t allocate(void** memory, std::size_t bytes, int place) {
  if (fails()) return cudaErrorUnknown;
  ++emulator::traffic.allocations;
  *memory = ::operator new(bytes, alignment);
  std::memset(*memory, 0xff, bytes);  // NaN in every format.
  allocations[static_cast<char*>(*memory)] = {bytes, place};
  return cudaSuccess;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  return std::array{"no error", "invalid argument", "invalid device", "injected fault"}[status];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int device) {
  *value = 8 + device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = context == nullptr ? 0 : *context;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count) return cudaErrorInvalidDevice;
  context = &contexts[device];
  current_device();
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned /*flags*/) {
  *function = std::strcmp(name, "cuCtxGetCurrent") == 0 ? reinterpret_cast<void*>(get_context)
                                                        : reinterpret_cast<void*>(set_context);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return allocate(memory, bytes, current_device());
}

cudaError_t cudaMallocHost(void** memory, std::size_t bytes) {
  return allocate(memory, bytes, pinned);
}

// It does not wait, so the sanitizer sees any queued work that still needs the memory.
cudaError_t cudaFree(void* memory) {
  current_device();
  allocations.erase(static_cast<char*>(memory));
  ::operator delete(memory, alignment);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (fails()) return cudaErrorUnknown;
  const bool is_upload = kind == cudaMemcpyHostToDevice;
  EmulatedStream& queue = resolve(stream);
  // A copy with pageable memory would make the host wait unseen.
  if (place_of(is_upload ? to : from, bytes) != queue.device ||
      place_of(is_upload ? from : to, bytes) != pinned) {
    return cudaErrorInvalidValue;
  }
  ++(is_upload ? emulator::traffic.uploads : emulator::traffic.downloads);
  queue.queue.emplace_back([=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = &streams().emplace_back(EmulatedStream{.device = current_device()});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  resolve(stream).run_until(resolve(stream).end());
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = emulator::is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  if (fails()) return cudaErrorUnknown;
  ++emulator::traffic.allocations;
  *event = new EmulatedEvent{.device = current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (fails()) return cudaErrorUnknown;
  if (event->device != resolve(stream).device) return cudaErrorInvalidValue;
  event->stream = &resolve(stream);
  event->place = event->stream->end();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->stream) event->stream->run_until(event->place);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t emulator::launch(std::function<void()> thread, dim3 grid, dim3 block,
                             cudaStream_t stream) {
  if (fails()) return cudaErrorUnknown;
  if (grid.x == 0 || resolve(stream).device != current_device()) return cudaErrorInvalidValue;
  ++traffic.launches;
  resolve(stream).queue.emplace_back([thread = std::move(thread), grid, block] {
    for (blockIdx.x = grid.x; blockIdx.x-- > 0;) {
      for (threadIdx.x = block.x; threadIdx.x-- > 0;) {
        next_shuffle = 0;
        thread();
      }
    }
  });
  return cudaSuccess;
}

std::uint64_t emulator::shuffle_down(std::uint64_t bits, unsigned distance) {
  if (next_shuffle == shuffles.size()) shuffles.emplace_back();
  auto& lanes = shuffles[next_shuffle++];
  const unsigned lane = threadIdx.x % warp_size;
  lanes[lane] = bits;
  return lane + distance < warp_size ? lanes[lane + distance] : bits;
}
