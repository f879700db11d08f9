// A program that was built without vralloc.
#include <c10/cuda/CUDACachingAllocator.h>

#include <cstdio>

int main() {
  namespace caching = c10::cuda::CUDACachingAllocator;
  caching::init(c10::cuda::device_count());
  caching::raw_delete(caching::raw_alloc(64 << 20));
  std::printf("allocated from %s\n", caching::name().c_str());
}
