// Times warm pairs of an allocation and its free. Prints microseconds a pair on standard error.
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

using Allocate = cudaError_t (*)(void **, size_t);
using Free = cudaError_t (*)(void *);

static void time_pair(const char *title, size_t bytes, Allocate allocate = cudaMalloc, Free free = cudaFree) {
    auto run = [&](int pairs) {
        for (void *block; pairs > 0; pairs--)
            if (allocate(&block, bytes) || free(block)) std::exit(1);
    };
    run(5);
    auto start = std::chrono::steady_clock::now();
    std::chrono::duration<double, std::micro> elapsed{};
    long pairs = 0;
    for (; elapsed.count() < 50000; pairs += 20) {
        run(20);
        elapsed = std::chrono::steady_clock::now() - start;
    }
    std::fprintf(stderr, "%s = %f\n", title, elapsed.count() / pairs);
}

int main() {
    // Keeps the driver's page for small blocks alive, as in any real program.
    void *kept;
    if (cudaMalloc(&kept, 1)) return 1;
    time_pair("`cudaMalloc` and `cudaFree`, 4 KiB", 4 << 10);
    time_pair("`cudaMalloc` and `cudaFree`, 2 MiB", 2 << 20);
    time_pair("`cudaMalloc` and `cudaFree`, 64 MiB", 64 << 20);
    time_pair("`cudaMalloc` and `cudaFree`, 1 GiB", 1 << 30);
    time_pair("`cudaMallocPitch` and `cudaFree`, 1080 rows of 5760", 5760, [](void **block, size_t width) {
        size_t pitch;
        return cudaMallocPitch(block, &pitch, width, 1080);
    });
    time_pair("`cudaMallocHost` and `cudaFreeHost`, 2 MiB", 2 << 20, cudaMallocHost, cudaFreeHost);
}
