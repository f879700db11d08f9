// Shared by the programs that run on a real GPU. None of them knows about vralloc.
#pragma once
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr size_t MiB = 1 << 20;

// Ends the program if a call fails.
#define MUST(call)                                                         \
    do {                                                                   \
        if (int status_ = (call)) {                                        \
            std::printf("line %d: %s gave %d\n", __LINE__, #call, status_); \
            std::exit(1);                                                  \
        }                                                                  \
    } while (0)

// Prints a result, which must be the same with and without the preload.
#define SHOW(value) std::printf("%s = %lld\n", #value, (long long)(value))

inline char *device_block(size_t bytes) {
    char *block;
    MUST(cudaMalloc(&block, bytes));
    return block;
}

inline bool holds(const void *block, size_t bytes, char value) {
    std::vector<char> copy(bytes);
    MUST(cudaMemcpy(copy.data(), block, bytes, cudaMemcpyDeviceToHost));
    return std::all_of(copy.begin(), copy.end(), [=](char byte) { return byte == value; });
}

inline void fill(void *block, size_t bytes, char value) {
    MUST(cudaMemset(block, value, bytes));
    MUST(cudaDeviceSynchronize());
}

inline size_t free_memory() {
    size_t free, total;
    MUST(cudaMemGetInfo(&free, &total));
    return free;
}
