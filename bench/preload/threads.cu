// Threads replace random blocks on streams of their own, through the runtime and through the driver.
// Prints microseconds a pair, over all threads together, on standard error.
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <random>
#include <vector>

using Allocate = cudaError_t (*)(void **, size_t, cudaStream_t);
using Free = cudaError_t (*)(void *, cudaStream_t);

static double pairs_a_second(Allocate allocate, Free free, unsigned seed) {
    cudaStream_t stream;
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) std::exit(1);
    std::minstd_rand random(seed);
    void *blocks[16] = {};
    auto run_for = [&](double seconds) {
        auto start = std::chrono::steady_clock::now();
        for (long pairs = 1;; pairs++) {
            void *&block = blocks[random() % 16];
            if ((block && free(block, stream)) || allocate(&block, size_t{512} << random() % 14, stream)) std::exit(1);
            if (pairs % 128) continue;
            std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
            if (elapsed.count() > seconds) return pairs / elapsed.count();
        }
    };
    run_for(0.1);
    double rate = run_for(0.1);
    // So that no thread is timed while others have stopped.
    run_for(0.02);
    for (void *block : blocks) free(block, stream);
    cudaStreamDestroy(stream);
    return rate;
}

static void time_threads(const char *title, Allocate allocate, Free free) {
    for (unsigned count : {1, 8}) {
        std::vector<std::future<double>> threads;
        for (unsigned seed = 1; seed <= count; seed++)
            threads.push_back(std::async(std::launch::async, pairs_a_second, allocate, free, seed));
        double rate = 0;
        for (auto &thread : threads) rate += thread.get();
        std::fprintf(stderr, "%s, %s = %f\n", title, count == 1 ? "one thread" : "eight threads together", 1e6 / rate);
    }
}

template <class Function>
static Function of_driver(const char *name) {
    void *found = nullptr;
    if (cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault) || !found) std::exit(1);
    return reinterpret_cast<Function>(found);
}

int main() {
    time_threads("`cudaMallocAsync` and `cudaFreeAsync`", cudaMallocAsync, cudaFreeAsync);
    time_threads("`cuMemAllocAsync` and `cuMemFreeAsync`", of_driver<Allocate>("cuMemAllocAsync"), of_driver<Free>("cuMemFreeAsync"));
}
