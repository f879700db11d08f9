#include <cstdio>
#include <vector>
#include <vralloc.hpp>

__global__ void add_one(float* values, size_t count) {
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) values[index] += 1;
}

int main() {
  const size_t part_bytes = 32 << 20;
  const cudaStream_t stream = nullptr;
  vralloc::check(vralloc_configure("limit:1GiB"));

  std::vector<vralloc::parked> parts;  // 1.5 GiB in all
  while (parts.size() < 48) {
    vralloc::buffer part(part_bytes, stream);
    cudaMemsetAsync(part.data(), 0, part_bytes, stream);
    parts.emplace_back(std::move(part), stream);
  }
  for (int pass = 0; pass < 5; ++pass) {
    for (vralloc::parked& part : parts) {
      const auto values = part.borrow<float>(stream);  // later parts are on their way meanwhile
      add_one<<<(values.size() + 255) / 256, 256, 0, stream>>>(values.data(), values.size());
    }
  }
  for (vralloc::parked& part : parts) {
    const auto values = part.borrow<const float>(stream);
    float last = 0;
    cudaMemcpy(&last, values.data() + values.size() - 1, sizeof last, cudaMemcpyDefault);
    if (last != 5) return 1;
  }
  std::puts("every part was added to five times");
}
