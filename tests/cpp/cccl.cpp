// The memory resource behind CCCL's type-erased reference. Built against both forms of the concept.
#include <cuda_runtime_api.h>

#include <vralloc/cccl.hpp>

#include "expect.hpp"

using cuda::mr::device_accessible;
using vralloc::device_resource;

#if CCCL_VERSION < 3001000
static_assert(cuda::mr::async_resource_with<device_resource, device_accessible>);

/// Gives the older reference the later spelling.
struct reference {
  reference(device_resource& resource) : erased(resource) {}
  void* allocate_sync(size_t n, size_t alignment) { return erased.allocate(n, alignment); }
  void deallocate_sync(void* p, size_t n, size_t alignment) { erased.deallocate(p, n, alignment); }
  void* allocate(cuda::stream_ref stream, size_t n, size_t alignment) {
    return erased.allocate_async(n, alignment, stream);
  }
  void deallocate(cuda::stream_ref stream, void* p, size_t n, size_t alignment) {
    erased.deallocate_async(p, n, alignment, stream);
  }
  cuda::mr::async_resource_ref<device_accessible> erased;
};
#else
static_assert(cuda::mr::resource_with<device_resource, device_accessible>);
using reference = cuda::mr::resource_ref<device_accessible>;
#endif

void sizes_alignments_and_pools_are_honoured(vralloc_device device) {
  const vralloc::pool pool(device, "limit:8MiB");
  device_resource resource(device, pool.get());
  reference erased(resource);
  const cuda::stream_ref stream(cudaStreamLegacy);

  void* plain = erased.allocate_sync(100, 8);
  void* aligned = erased.allocate(stream, 100, 1 << 16);
  EXPECT(range_of(plain).pool == pool.get() && range_of(plain).requested_size == 100);
  EXPECT(reinterpret_cast<std::uintptr_t>(aligned) % (1 << 16) == 0);
  EXPECT(erased.allocate(stream, 0, 256) == nullptr);
  EXPECT(throws<std::bad_alloc>([&] { (void)erased.allocate(stream, 16 * MiB, 256); }, "of memory"));
  erased.deallocate(stream, plain, 100, 8);
  erased.deallocate_sync(aligned, 100, 1 << 16);
  EXPECT(live_blocks(device) == 0);
}

void memory_outlives_the_allocating_stream() {
  device_resource resource;
  reference erased(resource);
  cudaStream_t first = nullptr, second = nullptr;
  cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);

  char* memory = static_cast<char*>(erased.allocate(first, MiB, 256));
  cudaMemsetAsync(memory, 9, MiB, first);
  cudaStreamSynchronize(first);
  cudaStreamDestroy(first);
  char last = 0;
  cudaMemcpyAsync(&last, memory + MiB - 1, 1, cudaMemcpyDeviceToHost, second);
  erased.deallocate(second, memory, MiB, 256);
  cudaStreamSynchronize(second);
  cudaStreamDestroy(second);
  EXPECT(last == 9 && live_blocks(vralloc::gpu()) == 0 && cudaGetLastError() == cudaSuccess);
}

int main() {
  std::printf("CCCL %d\n", CCCL_VERSION);
  sizes_alignments_and_pools_are_honoured(vralloc::host());
  skip_without_gpu();
  sizes_alignments_and_pools_are_honoured(vralloc::gpu());
  memory_outlives_the_allocating_stream();
  return failures != 0;
}
