// Works again and again through data half as large again as the limit, and compares the time of a
// pass with that of its kernels alone and of the least copying that it needs.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>
#include <vralloc.hpp>

constexpr size_t kPartBytes = 64 << 20, kParts = 96, kCount = kPartBytes / sizeof(float);

__global__ void work(const float* from, float* to, int rounds) {
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  float value = from[index];
  for (int round = 0; round < rounds; ++round) value = value * 0.5f + 1;
  to[index] = value;
}

template <class Pass>
double milliseconds(Pass pass) {
  constexpr int kPasses = 3;
  for (int warm_up = 0; warm_up < 2; ++warm_up) pass();
  cudaDeviceSynchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int timed = 0; timed < kPasses; ++timed) pass();
  cudaDeviceSynchronize();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / kPasses;
}

int main() {
  cudaStream_t stream, other;
  for (cudaStream_t* each : {&stream, &other}) cudaStreamCreateWithFlags(each, cudaStreamNonBlocking);
  vralloc::check(vralloc_limit_set(vralloc::gpu(), (2 * kParts / 3 + 2) * kPartBytes));
  vralloc::buffer in(kPartBytes, stream), out(kPartBytes, stream);
  vralloc::buffer host_in(vralloc::pinned(), kPartBytes), host_out(vralloc::pinned(), kPartBytes);
  const auto launch = [&](const float* from, float* to, int rounds) {
    work<<<kCount / 256, 256, 0, stream>>>(from, to, rounds);
  };
  std::vector<vralloc::parked> parts;
  while (parts.size() < kParts) parts.emplace_back(vralloc::buffer(kPartBytes, stream), stream);

  std::puts("| Data | Kernels, ms | Copies, ms | Parked, ms | Over the slower |\n|---|--:|--:|--:|--:|");
  for (const bool writes : {false, true}) {
    const double copies = milliseconds([&] {
      for (size_t part = 0; part < kParts / 3; ++part) {
        cudaMemcpyAsync(in.data(), host_in.data(), kPartBytes, cudaMemcpyDefault, stream);
        if (writes) cudaMemcpyAsync(host_out.data(), out.data(), kPartBytes, cudaMemcpyDefault, other);
      }
    });
    for (const int rounds : {1, 700, 2000}) {
      const double kernels = milliseconds([&] {
        for (size_t part = 0; part < kParts; ++part) launch(in.data<float>(), out.data<float>(), rounds);
      });
      const double parked = milliseconds([&] {
        for (vralloc::parked& part : parts) {
          if (writes) {
            const auto values = part.borrow<float>(stream);
            launch(values.data(), values.data(), rounds);
          } else {
            launch(part.borrow<const float>(stream).data(), out.data<float>(), rounds);
          }
        }
      });
      std::printf("| %s | %.1f | %.1f | %.1f | %.2f× |\n", writes ? "changed" : "only read", kernels, copies, parked,
                  parked / std::max(kernels, copies));
    }
  }
  return cudaDeviceSynchronize() != cudaSuccess;
}
