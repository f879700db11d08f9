// A buffer that does not fit in its pool.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <vector>

#include "expect.hpp"

int main() {
  skip_without_gpu();
  const vralloc::pool pool(vralloc::gpu(), "limit:8MiB,overflow:32MiB");
  const vralloc::scoped_pool route(pool);
  vralloc::buffer spike(vralloc::gpu(), 24 * MiB, nullptr);
  std::vector<char> copy(spike.size());
  cudaMemset(spike.data(), 7, spike.size());
  EXPECT(cudaMemcpy(copy.data(), spike.data(), copy.size(), cudaMemcpyDefault) == cudaSuccess);
  EXPECT(std::all_of(copy.begin(), copy.end(), [](char byte) { return byte == 7; }));
  EXPECT(vralloc::stats(vralloc::gpu()).overflow_bytes == 16 * MiB);
  EXPECT(throws<std::bad_alloc>([] { vralloc::buffer(vralloc::gpu(), 24 * MiB); }, "its cap"));
  return failures != 0;
}
