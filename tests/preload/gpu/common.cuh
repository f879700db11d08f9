// Shared by the programs that run on a real GPU. None of them knows about vralloc.
#pragma once
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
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

// Writes to `block`, and then to `done`, after about 0.1 seconds.
__global__ void write_late(char *block, volatile int *done) {
    for (int i = 0; i < 100; i++) __nanosleep(1000000);
    *block = 1;
    if (done) *done = 1;
}

inline cudaStream_t new_stream() {
    cudaStream_t stream;
    MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

inline int *new_flag() {
    int *flag;
    MUST(cudaMallocHost(&flag, sizeof *flag));
    *flag = 0;
    return flag;
}

#define SCENARIO(name) {#name, name}

inline int run_scenario(int argc, char **argv, std::map<std::string, void (*)()> scenarios) {
    if (argc != 2 || !scenarios.count(argv[1])) return std::puts("name one scenario"), 2;
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    scenarios[argv[1]]();
    return 0;
}
