/* Uses only the driver, linked directly. */
#include <cuda.h>
#include <stdio.h>

#define MUST(call) if (call) return printf("%s failed\n", #call), 1

int main(void) {
    CUcontext context;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxSetCurrent(context));
    unsigned long long sum = 0;
    for (unsigned round = 0; round < 100; round++) {
        size_t count = 1000 << round % 10;
        CUdeviceptr block;
        unsigned *copy;
        MUST(cuMemAlloc(&block, 4 * count));
        MUST(cuMemAllocHost((void **)&copy, 4 * count));
        MUST(cuMemsetD32(block, round, count));
        MUST(cuMemcpyDtoH(copy, block, 4 * count));
        for (size_t i = 0; i < count; i++) sum += copy[i];
        MUST(cuMemFree(block));
        MUST(cuMemFreeHost(copy));
    }
    MUST(cuDevicePrimaryCtxRelease(0));
    printf("%llu\n", sum);
}
