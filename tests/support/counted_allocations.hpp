#pragma once

// Replaces the program's operator new, so only one file of a program may include this.

#include <atomic>
#include <cstdlib>
#include <new>

namespace spikeguard::testing {
inline std::atomic<long> allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++spikeguard::testing::allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
