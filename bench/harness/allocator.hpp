// What the harness asks of an allocator. Each file in allocators/ becomes a program of its own.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

struct OutOfMemory : std::runtime_error {
  OutOfMemory() : std::runtime_error("out of memory") {}
};

// Totals so far. Only vralloc has them.
struct PageCounts {
  uint64_t moves = 0, maps = 0, unmaps = 0;
};

// Starts with nothing cached, and gives all its memory back to the driver when destroyed.
struct Allocator {
  virtual ~Allocator() = default;
  virtual void* allocate(size_t bytes, cudaStream_t stream) = 0;
  virtual void free(void* ptr, size_t bytes, cudaStream_t stream) = 0;
  virtual void add_stream(cudaStream_t) {}
  // For a stream that is never destroyed, so that the allocator need not be told of its end.
  virtual void add_lasting_stream(cudaStream_t) {}
  // A separate pool, which must end before this allocator. Null if it has no such thing.
  virtual std::unique_ptr<Allocator> make_pool() { return nullptr; }
  virtual PageCounts page_counts() { return {}; }
};

// One of vralloc's names may be followed by this and the path of another build of the library.
constexpr char kBuildSeparator = '@';

std::unique_ptr<Allocator> make_allocator(const std::string& name);

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report this failure as its own
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory();
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline size_t free_device_bytes() {
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  return free;
}
