// The CUDA scan beside a kernel that only reads. Each is timed from the call until the host has
// seen it end, as a training loop would feel it. Like kernel_checks.cpp, it takes the kernels
// without the rest of the engine, so that a machine with nothing but nvcc can build it.

#include <cstdio>
#include <numeric>

#include "paired.hpp"
#include "scan/backends.hpp"
#include "scan/cuda/runtime.hpp"
#include "workloads.hpp"

namespace spikeguard::bench {
namespace {

using scanning::check_cuda;

constexpr unsigned read_threads = 256;
constexpr unsigned loads_per_thread = 8;
constexpr std::size_t read_block_bytes = sizeof(uint4) * read_threads * loads_per_thread;
// In every format this byte makes ordinary numbers.
constexpr int filler = 0x3c;

__global__ void read_all(const uint4* packs, unsigned* never_written) {
  const uint4* mine = packs + std::size_t{blockIdx.x} * read_threads * loads_per_thread;
  unsigned seen = 0;
#pragma unroll
  for (unsigned k = 0; k < loads_per_thread; ++k) {
    const uint4 pack = __ldg(mine + k * read_threads + threadIdx.x);
    seen |= pack.x | pack.y | pack.z | pack.w;
  }
  if (seen == 0) *never_written = seen;
}

void measure(const char* label, ScalarType type, const std::vector<std::int64_t>& sizes) {
  const std::size_t element = scanning::element_bytes(type);
  const std::size_t bytes = std::reduce(sizes.begin(), sizes.end()) * element;
  const std::size_t blocks = (bytes + read_block_bytes - 1) / read_block_bytes;
  const auto memory = scanning::device_array<char>(blocks * read_block_bytes);
  check_cuda(cudaMemset(memory.get(), filler, blocks * read_block_bytes), "fill the gradients");

  std::vector<TensorView> views;
  std::vector<std::size_t> indices;
  char* next = memory.get();
  for (const std::int64_t size : sizes) {
    indices.push_back(views.size());
    views.push_back({next, static_cast<std::size_t>(size), type, 0, nullptr});
    next += size * element;
  }
  std::vector<scanning::SquareSum> sums(views.size());
  const auto kernels = scanning::CudaScan::create();
  const auto scan = [&] {
    kernels->start({views, indices}, {});
    kernels->finish(sums, {});
  };
  const auto read = [&] {
    read_all<<<static_cast<unsigned>(blocks), read_threads>>>(
        reinterpret_cast<uint4*>(memory.get()), reinterpret_cast<unsigned*>(memory.get()));
    check_cuda(cudaGetLastError(), "launch the plain read");
    check_cuda(cudaStreamSynchronize(nullptr), "finish the plain read");
  };
  const Paired result = time_paired(scan, read, 51, 5);
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  std::printf("%-24s %8.1f us %6.0f GB/s   read: %8.1f us %6.0f GB/s   %3.0f%% of the read\n",
              label, result.ours * 1e6, gigabytes / result.ours, result.peer * 1e6,
              gigabytes / result.peer, 100 / result.ratio);
}

void measure_all() {
  cudaDeviceProp device{};
  check_cuda(cudaGetDeviceProperties(&device, 0), "describe the device");
  std::printf("%s; the target is 90%% of the read\n", device.name);
  const std::vector<std::int64_t> model = gpt2_sizes();
  measure("GPT-2 small, fp32", ScalarType::fp32, model);
  measure("GPT-2 small, bf16", ScalarType::bf16, model);
  measure("GPT-2 small, fp16", ScalarType::fp16, model);
  std::vector<std::int64_t> tenfold;
  for (int time = 0; time < 10; ++time) tenfold.insert(tenfold.end(), model.begin(), model.end());
  measure("ten times that, bf16", ScalarType::bf16, tenfold);
  measure("10,000 x 256, fp32", ScalarType::fp32, std::vector<std::int64_t>(10'000, 256));
}

}  // namespace
}  // namespace spikeguard::bench

int main() {
  try {
    spikeguard::bench::measure_all();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
