// Prints what a program can observe of the driver, in the scenario that its argument names.
#include <cuda.h>

#include <cstring>
#include <thread>

#include "common.cuh"

__global__ void increment(char *block) { ++*block; }

static void free_waits() {
    cudaStream_t slow = new_stream(), other = new_stream();
    for (size_t bytes : {size_t(512), 4 * MiB}) {
        int *done = new_flag();
        char *block = device_block(bytes);
        write_late<<<1, 1, 0, slow>>>(block, done);
        MUST(cudaFree(block));
        std::printf("waited = %d\n", *done);
        block = device_block(bytes);
        MUST(cudaMemsetAsync(block, 7, bytes, other));
        MUST(cudaDeviceSynchronize());
        SHOW(holds(block, bytes, 7));
    }
}

static void other_frees_wait() {
    cudaStream_t stream = new_stream();
    char *pinned, *block = device_block(4 * MiB);
    int *done = new_flag();
    MUST(cudaMallocHost(&pinned, MiB));
    write_late<<<1, 1, 0, stream>>>(pinned, done);
    SHOW(cudaFreeHost(pinned));
    SHOW(*done);
    done = new_flag();
    write_late<<<1, 1, 0, stream>>>(block, done);
    SHOW(cudaFreeAsync(block, stream));
    SHOW(*done);
    MUST(cudaDeviceSynchronize());
    done = new_flag();
    block = device_block(4 * MiB);
    write_late<<<1, 1, 0, stream>>>(device_block(1), done);
    SHOW(cudaFreeAsync(block, new_stream()));
    SHOW(*done);
    SHOW(cudaDeviceSynchronize());
}

static void contexts() {
    CUcontext first, second;
    MUST(cudaFree(nullptr));
    MUST(cuCtxGetCurrent(&first));
    char *block = device_block(4 * MiB), *another = device_block(4 * MiB), *pinned;
    MUST(cudaMallocHost(&pinned, MiB));
    int *done = new_flag();
    MUST(cuCtxCreate(&second, nullptr, 0, 0));
    write_late<<<1, 1>>>(device_block(4 * MiB), done);
    SHOW(cudaFree(block));
    SHOW(*done);
    MUST(cudaDeviceSynchronize());
    SHOW(cudaFreeHost(pinned));
    CUcontext owner;
    MUST(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, (CUdeviceptr)device_block(4 * MiB)));
    SHOW(owner == second);
    MUST(cudaFree(device_block(8 * MiB)));
    MUST(cuCtxDestroy(second));
    std::thread([&] { SHOW(cuMemFree((CUdeviceptr)another)); }).join();
    block = device_block(8 * MiB);
    fill(block, 8 * MiB, 3);
    SHOW(holds(block, 8 * MiB, 3));
}

static void captures() {
    for (auto mode : {cudaStreamCaptureModeRelaxed, cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeGlobal}) {
        for (std::string call : {"free", "free elsewhere", "free pinned", "free async", "allocate"}) {
            std::printf("mode %d, %s\n", mode, call.c_str());
            char *pinned, *kept = device_block(1), *block = device_block(4 * MiB);
            MUST(cudaMallocHost(&pinned, MiB));
            MUST(cudaFree(device_block(8 * MiB)));
            cudaStream_t stream = new_stream();
            cudaGraph_t graph;
            MUST(cudaStreamBeginCapture(stream, mode));
            increment<<<1, 1, 0, stream>>>(kept);
            if (call == "free") SHOW(cudaFree(block));
            if (call == "free elsewhere") std::thread([&] { SHOW(cudaFree(block)); }).join();
            if (call == "free pinned") SHOW(cudaFreeHost(pinned));
            if (call == "free async") SHOW(cudaFreeAsync(block, stream));
            if (call == "allocate") SHOW(cudaMalloc(&kept, 8 * MiB));
            SHOW(cudaStreamEndCapture(stream, &graph));
            SHOW(cudaFree(block));
            cudaGetLastError();
        }
    }
}

static void describe(const char *what, const void *address) {
    cudaPointerAttributes attributes{};
    int status = cudaPointerGetAttributes(&attributes, address);
    CUdeviceptr base = 0, start = 0;
    size_t size = 0, range = 0;
    int range_status = cuMemGetAddressRange(&base, &size, (CUdeviceptr)address);
    cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (CUdeviceptr)address);
    cuPointerGetAttribute(&range, CU_POINTER_ATTRIBUTE_RANGE_SIZE, (CUdeviceptr)address);
    std::printf("%s: %d, type %d on %d, pointers %d %d; %d, offset %lld of %zu; %d %zu\n", what, status,
                attributes.type, attributes.device, attributes.devicePointer == address,
                attributes.hostPointer == address, range_status, base ? (long long)address - (long long)base : -1,
                size, start == base, range);
}

static void pointers() {
    for (size_t bytes : {size_t(1000), 3 * MiB + 1}) {
        MUST(cudaFree(device_block(bytes + 8)));
        char *block = device_block(bytes);
        describe("start", block);
        describe("last byte", block + bytes - 1);
        describe("past the end", block + bytes + 8);
        MUST(cudaFree(block));
        describe("freed", block);
    }
    for (unsigned flags = 0; flags < 8; flags++) {
        char *pinned;
        unsigned found;
        MUST(cudaHostAlloc(&pinned, 5000, flags));
        MUST(cudaHostGetFlags(&found, pinned));
        std::printf("flags %u are %u\n", flags, found);
        describe("pinned", pinned + 1);
        MUST(cudaFreeHost(pinned));
        describe("freed", pinned);
    }
}

static void attributes() {
    unsigned long long ids[2];
    for (auto &id : ids) {
        CUdeviceptr block = (CUdeviceptr)device_block(4 * MiB);
        MUST(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block));
        MUST(cuMemFree(block));
    }
    SHOW(ids[0] != ids[1]);
    for (int round = 0; round < 2; round++) {
        CUdeviceptr block = (CUdeviceptr)device_block(4 * MiB);
        int synchronous = 0, on = 1;
        MUST(cuPointerGetAttribute(&synchronous, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
        SHOW(synchronous);
        MUST(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
        MUST(cuMemFree(block));
    }
}

static void errors() {
    char *block = device_block(4 * MiB), *pinned, *other;
    MUST(cudaMallocHost(&pinned, MiB));
    SHOW(cudaMalloc(&other, 0));
    SHOW(other == nullptr);
    SHOW(cudaMalloc(&other, size_t(1) << 40));
    SHOW(cudaMalloc(&other, ~size_t(0)));
    SHOW(cudaGetLastError());
    SHOW(cuMemAlloc(nullptr, 1));
    SHOW(cudaFree(block + 512));
    SHOW(cudaFree(&other));
    SHOW(cudaFreeHost(block));
    SHOW(cudaFree(pinned));
    SHOW(cudaFree(block));
    SHOW(cudaFree(block));
    cudaIpcMemHandle_t handle;
    SHOW(cudaIpcGetMemHandle(&handle, block));
    SHOW(cudaFreeHost(pinned));
    SHOW(cudaFreeHost(pinned));
    SHOW(cudaMallocHost(&pinned, MiB));
    SHOW(cuMemFree((CUdeviceptr)pinned));
    SHOW(cuMemFreeHost(device_block(MiB)));
    block = device_block(4 * MiB);
    fill(block, 4 * MiB, 5);
    SHOW(holds(block, 4 * MiB, 5));
}

static void failed_kernel() {
    char *block = device_block(4 * MiB), *other;
    MUST(cudaFree(device_block(8 * MiB)));
    increment<<<1, 1>>>(nullptr);
    SHOW(cudaDeviceSynchronize());
    SHOW(cudaMalloc(&other, 8 * MiB));
    SHOW(cudaMalloc(&other, 16 * MiB));
    SHOW(cudaFree(block));
    SHOW(cudaMalloc(&other, 4 * MiB));
}

static void pitched() {
    for (size_t width : {0ul, 1ul, 31ul, 33ul, 511ul, 512ul, 513ul, 5760ul, MiB + 1, (1ul << 31) - 512, 1ul << 31, ~0ul})
        for (size_t height : {0ul, 1ul, 3ul, 1ul << 40, ~0ul}) {
            CUdeviceptr block = 0, base = 0;
            size_t pitch = 7, bytes = 0;
            void *other = nullptr;
            SHOW(cudaMallocPitch(&other, &pitch, width, height));
            SHOW(other ? pitch : 0);
            SHOW(cudaFree(other));
            for (unsigned element : {0, 3, 4, 8, 16}) {
                SHOW(cuMemAllocPitch(&block, &pitch, width, height, element));
                if (!block) continue;
                MUST(cuMemGetAddressRange(&base, &bytes, block));
                std::printf("pitch %zu, %zu bytes, %d\n", pitch, bytes, base == block && block % 512 == 0);
                MUST(cuMemsetD2D8(block, pitch, 5, std::min(width, MiB), height) || cuMemFree(block));
                block = 0;
            }
        }
    cudaPitchedPtr volume;
    MUST(cudaMalloc3D(&volume, {1000, 30, 20}));
    SHOW(volume.pitch);
}

static void other_kinds() {
    char *block;
    MUST(cudaFree(device_block(4 * MiB)));
    SHOW(cudaMallocManaged(&block, 4 * MiB));
    describe("managed", block);
    SHOW(cudaFree(block));
    SHOW(cudaMallocAsync(&block, 4 * MiB, 0));
    SHOW(cudaFreeAsync(block, 0));
    SHOW(cudaMallocAsync(&block, 4 * MiB, 0));
    SHOW(cudaFree(block));
}

static void reset() {
    for (int round = 0; round < 3; round++) {
        char *pinned, *kept = device_block(4 * MiB);
        MUST(cudaFree(device_block(8 * MiB)));
        char *block = device_block(8 * MiB);
        fill(block, 8 * MiB, round);
        SHOW(holds(block, 8 * MiB, round));
        MUST(cudaFree(block));
        MUST(cudaMallocHost(&pinned, MiB));
        std::memset(pinned, 1, MiB);
        MUST(cudaFreeHost(pinned));
        MUST(cudaDeviceReset());
        SHOW(cudaFree(kept));
    }
}

static void threads() {
    std::vector<std::thread> all;
    for (int id = 1; id <= 4; id++)
        all.emplace_back([id] {
            cudaStream_t stream = new_stream();
            for (int round = 0; round < 50; round++) {
                size_t bytes = 512 << round % 13;
                char *block = device_block(bytes);
                cudaGraph_t graph;
                if (id == 1) MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
                if (id == 1) MUST(cudaStreamEndCapture(stream, &graph));
                MUST(cudaMemsetAsync(block, id, bytes, stream));
                MUST(cudaStreamSynchronize(stream));
                MUST(!holds(block, bytes, id));
                MUST(cudaFree(block));
            }
        });
    for (auto &thread : all) thread.join();
    SHOW(all.size());
}

// The next three need the card to themselves.
static void memory_info() {
    size_t before = free_memory();
    for (size_t bytes : {size_t(1000), MiB, 3 * MiB, 500 * MiB}) {
        MUST(cudaFree(device_block(bytes)));
        SHOW(before - free_memory());
    }
}

static void whole_card() {
    size_t bytes = free_memory() - 256 * MiB, pitch;
    char *block;
    for (int kind = 0; kind < 3; kind++) {
        MUST(cudaFree(device_block(1000 * MiB)));
        if (kind == 0) SHOW(cudaMalloc(&block, bytes));
        if (kind == 1) SHOW(cudaMallocPitch(&block, &pitch, MiB, bytes / MiB));
        if (kind == 2) SHOW(cudaMallocAsync(&block, bytes, 0));
        SHOW(cudaFree(block));
    }
}

// The MiB that live blocks take. Small ones share pages, so rounding them up can cost a whole place.
static void held() {
    for (size_t bytes : {MiB / 16, MiB / 4, MiB / 2, 2 * MiB / 3 / 512 * 512, MiB, 3 * MiB, 301 * MiB}) {
        size_t before = free_memory();
        for (size_t total = 0; total < 200 * MiB; total += bytes) device_block(bytes);
        std::printf("%zu\n", (before - free_memory()) / MiB);
    }
}

int main(int argc, char **argv) {
    return run_scenario(argc, argv,
                        {SCENARIO(free_waits), SCENARIO(other_frees_wait), SCENARIO(contexts), SCENARIO(captures),
                         SCENARIO(pointers), SCENARIO(attributes), SCENARIO(errors), SCENARIO(failed_kernel),
                         SCENARIO(other_kinds), SCENARIO(reset), SCENARIO(threads), SCENARIO(memory_info),
                         SCENARIO(whole_card), SCENARIO(held), SCENARIO(pitched)});
}
