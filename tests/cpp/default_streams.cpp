// A null stream keeps its meaning in each part of a program that is built both ways. This file is
// compiled twice, without inlining, so that a function with two definitions would show.
#include <vralloc/rmm.hpp>

#include "expect.hpp"

namespace {

template <class Resource>
void* stream_of_allocation() {
  Resource resource(vralloc::host());
  const cuda::stream_ref null_stream{cudaStream_t{}};
  void* memory = resource.allocate(null_stream, 1);
  void* stream = range_of(memory).stream;
  resource.deallocate(null_stream, memory, 1);
  return stream;
}

void expect_null_to_mean(void* expected) {
  EXPECT(range_of(vralloc::buffer(vralloc::host(), 1, nullptr).data()).stream == expected);
  EXPECT(stream_of_allocation<vralloc::device_resource>() == expected);
  EXPECT(stream_of_allocation<vralloc::rmm_resource>() == expected);

  vralloc_block block{};
  vralloc::check(vralloc_allocate(vralloc::host(), 1, nullptr, &block));
  EXPECT(range_of(block.ptr).stream == expected);
  vralloc::check(vralloc_free(block.ptr));
}

}  // namespace

void check_per_thread_part();

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
void check_per_thread_part() { expect_null_to_mean(cudaStreamPerThread); }
#else
int main() {
  expect_null_to_mean(nullptr);
  check_per_thread_part();
  return failures != 0;
}
#endif
