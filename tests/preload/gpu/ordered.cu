// Prints what a program can observe of the stream-ordered calls, in the scenario that its argument names.
#include <cuda.h>

#include <cstdint>
#include <cstdlib>
#include <thread>

#include "common.cuh"

static cudaMemPool_t default_pool() {
    cudaMemPool_t pool;
    MUST(cudaDeviceGetDefaultMemPool(&pool, 0));
    return pool;
}

static cudaMemPool_t new_pool(size_t most = 0, cudaMemAllocationHandleType handles = cudaMemHandleTypeNone,
                              cudaMemLocationType where = cudaMemLocationTypeDevice) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.handleTypes = handles;
    properties.location = {where, 0};
    properties.maxSize = most;
    cudaMemPool_t pool;
    MUST(cudaMemPoolCreate(&pool, &properties));
    return pool;
}

static uint64_t figure(cudaMemPool_t pool, cudaMemPoolAttr which) {
    uint64_t value;
    MUST(cudaMemPoolGetAttribute(pool, which, &value));
    return value;
}

static int set(cudaMemPool_t pool, cudaMemPoolAttr which, uint64_t value) {
    return cudaMemPoolSetAttribute(pool, which, &value);
}

static uint64_t used(cudaMemPool_t pool) { return figure(pool, cudaMemPoolAttrUsedMemCurrent); }
static uint64_t most_used(cudaMemPool_t pool) { return figure(pool, cudaMemPoolAttrUsedMemHigh); }
// The driver takes memory in steps of 32 MiB, so only a coarser figure can be compared.
static uint64_t in_steps(uint64_t bytes) { return bytes / (128 * MiB); }
static uint64_t held(cudaMemPool_t pool) { return in_steps(figure(pool, cudaMemPoolAttrReservedMemCurrent)); }
static uint64_t most_held(cudaMemPool_t pool) { return in_steps(figure(pool, cudaMemPoolAttrReservedMemHigh)); }

static char *take(size_t bytes, cudaStream_t stream, cudaMemPool_t pool = nullptr) {
    char *block;
    MUST(pool ? cudaMallocFromPoolAsync(&block, bytes, pool, stream) : cudaMallocAsync(&block, bytes, stream));
    return block;
}

// No call waits for the kernel, and no other stream's block is written by it.
static void no_waits() {
    cudaStream_t other = new_stream();
    MUST(set(default_pool(), cudaMemPoolAttrReleaseThreshold, UINT64_MAX));
    int *done = new_flag();
    write_late<<<1, 1>>>(device_block(1), nullptr);
    fill(device_block(1), 1, 0);
    for (cudaStream_t slow : {new_stream(), cudaStream_t{}, cudaStreamPerThread}) {
        for (size_t bytes : {size_t(512), 64 * MiB}) {
            *done = 0;
            char *block = take(bytes, slow);
            write_late<<<1, 1, 0, slow>>>(block, done);
            MUST(cudaFreeAsync(block, slow));
            block = take(bytes, other);
            MUST(cudaMemsetAsync(block, 7, bytes, other));
            SHOW(*done);
            MUST(cudaDeviceSynchronize());
            SHOW(holds(block, bytes, 7));
            MUST(cudaFreeAsync(block, other));
        }
    }
}

static void other_frees() {
    cudaStream_t first = new_stream(), second = new_stream();
    int *done = new_flag();
    char *block = take(16 * MiB, first);
    MUST(cudaStreamSynchronize(first));
    write_late<<<1, 1, 0, second>>>(block, done);
    SHOW(cudaFreeAsync(block, second));
    block = take(16 * MiB, first);
    MUST(cudaMemsetAsync(block, 7, 16 * MiB, first));
    MUST(cudaStreamDestroy(first));
    MUST(cudaDeviceSynchronize());
    SHOW(holds(block, 16 * MiB, 7));
    *done = 0;
    write_late<<<1, 1, 0, second>>>(take(1, second), done);
    SHOW(cudaFree(block));
    SHOW(*done);
    MUST(set(default_pool(), cudaMemPoolAttrReleaseThreshold, 0));
    MUST(cudaFree(take(512 * MiB, second)));
    MUST(cudaDeviceSynchronize());
    // The driver goes on counting blocks that cudaFree has freed, so this is asked of the preload alone.
    SHOW(!std::getenv("VRALLOC_PRELOAD") || used(default_pool()) == 1);
    SHOW(held(default_pool()));
    for (int round = 0; round < 50; round++) {  // A new stream often gets a destroyed one's handle.
        cudaStream_t brief = new_stream();
        block = take(MiB + round, brief);
        MUST(cudaMemsetAsync(block, round, MiB, brief));
        MUST(cudaFreeAsync(block, brief));
        MUST(cudaStreamDestroy(brief));
    }
    SHOW(cudaDeviceSynchronize());
}

static void counters() {
    cudaStream_t stream = new_stream();
    cudaMemPool_t pool = new_pool();
    MUST(set(pool, cudaMemPoolAttrReleaseThreshold, UINT64_MAX));
    const auto show = [&](const char *when) {
        std::printf("%s: %lu %lu %lu %lu\n", when, used(pool), most_used(pool), held(pool), most_held(pool));
    };
    show("new");
    char *small = take(1000, stream, pool), *large = take(512 * MiB + 1, stream, pool);
    take(MiB, stream);
    show("taken");
    MUST(cudaFreeAsync(large, stream));
    show("freed");
    MUST(cudaStreamSynchronize(stream));
    SHOW(cudaMemPoolTrimTo(pool, 1024 * MiB));
    show("trimmed to more");
    SHOW(cudaMemPoolTrimTo(pool, 0));
    show("trimmed");
    SHOW(set(pool, cudaMemPoolAttrUsedMemHigh, 0));
    show("most used reset");
    SHOW(set(pool, cudaMemPoolAttrReservedMemHigh, 1));
    SHOW(set(pool, cudaMemPoolAttrReservedMemHigh, 0));
    show("most held reset");
    MUST(cudaFreeAsync(small, stream));
    take(128 * MiB, stream, pool);
    show("taken again");
}

static void threshold() {
    cudaStream_t stream = new_stream(), busy = new_stream();
    cudaEvent_t event;
    MUST(cudaEventCreate(&event));
    cudaMemPool_t pool = default_pool();
    int *done = new_flag();
    write_late<<<1, 1>>>(device_block(1), nullptr);
    for (uint64_t kept : {uint64_t{0}, 256 * MiB, UINT64_MAX}) {
        MUST(set(pool, cudaMemPoolAttrReleaseThreshold, kept));
        for (int wait = 0; wait < 3; wait++) {
            MUST(cudaFreeAsync(take(1024 * MiB, stream), stream));
            MUST(cudaEventRecord(event, stream));
            MUST(wait == 0 ? cudaStreamSynchronize(stream) : wait == 1 ? cudaEventSynchronize(event) : cudaDeviceSynchronize());
            SHOW(held(pool));
        }
    }
    // Neither a wait for one stream nor a trim waits for another.
    MUST(set(pool, cudaMemPoolAttrReleaseThreshold, 0));
    char *block = take(256 * MiB, busy);
    write_late<<<1, 1, 0, busy>>>(block, done);
    MUST(cudaFreeAsync(block, busy));
    MUST(cudaStreamSynchronize(stream));
    MUST(cudaMemPoolTrimTo(pool, 0));
    SHOW(*done);
    SHOW(cudaDeviceSynchronize());
    SHOW(held(pool));
}

static void pools() {
    cudaStream_t stream = new_stream();
    cudaMemPool_t small = new_pool(256 * MiB), current = new_pool();
    char *block, *kept = take(200 * MiB, stream, small);
    SHOW(cudaMallocFromPoolAsync(&block, 100 * MiB, small, stream));
    SHOW(cudaMallocFromPoolAsync(&block, 50 * MiB, small, stream));
    take(MiB, stream);
    MUST(cudaDeviceSetMemPool(0, current));
    block = take(2 * MiB, stream);
    std::printf("%lu %lu\n", used(default_pool()), used(current));
    SHOW(cudaMemPoolDestroy(current));
    SHOW(cudaMemPoolDestroy(small));
    SHOW(cudaMemPoolDestroy(default_pool()));
    take(4 * MiB, stream);
    SHOW(used(default_pool()));
    MUST(cudaMemsetAsync(kept, 3, 200 * MiB, stream));
    MUST(cudaStreamSynchronize(stream));
    SHOW(holds(kept, 200 * MiB, 3));
    SHOW(cudaFreeAsync(kept, stream));
    SHOW(cudaFree(block));
    cudaMemAccessDesc access{{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
    SHOW(cudaMemPoolSetAccess(default_pool(), &access, 1));
}

static void left_to_the_driver() {
    cudaStream_t stream = new_stream();
    cudaMemPool_t exportable = new_pool(0, cudaMemHandleTypePosixFileDescriptor);
    cudaMemPoolPtrExportData exported;
    int descriptor;
    char *block = take(MiB, stream, exportable);
    SHOW(cudaMemPoolExportToShareableHandle(&descriptor, exportable, cudaMemHandleTypePosixFileDescriptor, 0));
    SHOW(cudaMemPoolExportPointer(&exported, block));
    SHOW(used(exportable));
    SHOW(cudaFreeAsync(block, stream));
    block = take(MiB, stream, new_pool(0, cudaMemHandleTypeNone, cudaMemLocationTypeHostNuma));
    MUST(cudaStreamSynchronize(stream));
    SHOW(*block = 5);
    SHOW(cudaFreeAsync(block, stream));
    SHOW(cudaFreeAsync(take(MiB, stream), stream));
}

static void captures() {
    cudaStream_t stream = new_stream(), beside = new_stream();
    char *before = take(MiB, stream);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    char *temporary = take(8 * MiB, stream), *result = take(8 * MiB, stream);
    MUST(cudaMemsetAsync(temporary, 4, 8 * MiB, stream));
    MUST(cudaMemcpyAsync(result, temporary, 8 * MiB, cudaMemcpyDeviceToDevice, stream));
    SHOW(cudaFreeAsync(temporary, stream));
    SHOW(cudaFreeAsync(take(300 * MiB, beside), beside));
    SHOW(cudaStreamSynchronize(beside));
    SHOW(cudaFreeAsync(before, stream));
    SHOW(cudaStreamEndCapture(stream, &graph));
    size_t nodes;
    MUST(cudaGraphGetNodes(graph, nullptr, &nodes));
    SHOW(nodes);
    MUST(cudaGraphInstantiate(&executable, graph));
    MUST(cudaGraphLaunch(executable, stream));
    MUST(cudaStreamSynchronize(stream));
    SHOW(holds(result, 8 * MiB, 4));
    SHOW(cudaFreeAsync(result, stream));
    SHOW(cudaFreeAsync(before, stream));
}

static void pointers() {
    cudaMemPool_t pool = new_pool();
    take(700, 0, pool);
    for (size_t bytes : {size_t(1000), 70 * MiB + 3}) {
        char *block = take(bytes, 0, pool);
        const CUdeviceptr start = CUdeviceptr(block), inside = start + bytes / 2;
        CUdeviceptr base = 0;
        size_t size = 0;
        CUmemoryPool owner = nullptr;
        SHOW(start % 256);
        SHOW(cuMemGetAddressRange(&base, &size, inside));
        std::printf("%d %zu\n", base == start, size);
        SHOW(cuPointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, inside));
        SHOW(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, inside));
        SHOW(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, inside));
        std::printf("%d %zu %d\n", base == start, size, owner == pool);
        cudaPointerAttributes attributes;
        SHOW(cudaPointerGetAttributes(&attributes, block + 1));
        std::printf("%d %d\n", attributes.type, attributes.device);
        cudaIpcMemHandle_t handle;
        CUmemGenericAllocationHandle page;
        SHOW(cudaIpcGetMemHandle(&handle, block));
        SHOW(cuMemRetainAllocationHandle(&page, block));
    }
}

static void errors() {
    cudaStream_t stream = new_stream();
    char *block = take(MiB, stream), *other = block;
    SHOW(cudaMallocAsync(&other, 0, stream));
    SHOW(other == nullptr);
    SHOW(cudaMallocAsync(nullptr, 1, stream));
    SHOW(cudaMallocAsync(&other, size_t(1) << 40, stream));
    SHOW(cudaMallocAsync(&other, size_t(1) << 60, stream));
    SHOW(cudaMallocFromPoolAsync(&other, 1, nullptr, stream));
    SHOW(cudaFreeAsync(nullptr, stream));
    SHOW(cudaFreeAsync(block + 512, stream));
    SHOW(cudaFreeHost(block));
    SHOW(cudaFreeAsync(block, stream));
    MUST(cudaDeviceSynchronize());
    SHOW(cudaFreeAsync(block, stream));
    SHOW(cudaFree(block));
}

static void reset() {
    for (int round = 0; round < 3; round++) {
        cudaStream_t stream = new_stream();
        char *kept = take(8 * MiB, stream);
        MUST(cudaFreeAsync(take(64 * MiB, stream), stream));
        MUST(cudaMemsetAsync(kept, round, 8 * MiB, stream));
        MUST(cudaDeviceSynchronize());
        SHOW(holds(kept, 8 * MiB, round));
        SHOW(cudaDeviceReset());
        SHOW(cudaFreeAsync(kept, 0));
    }
}

static void threads() {
    std::vector<std::thread> all;
    for (int index = 0; index < 8; index++) {
        all.emplace_back([index] {
            cudaStream_t stream = index % 2 ? new_stream() : cudaStreamPerThread;
            for (size_t round = 0; round < 200; round++) {
                const size_t bytes = size_t(512) << (round + index) % 15;
                char *block = take(bytes, stream), last = -1;
                MUST(cudaMemsetAsync(block, index, bytes, stream));
                MUST(cudaMemcpyAsync(&last, block + bytes - 1, 1, cudaMemcpyDeviceToHost, stream));
                MUST(cudaFreeAsync(block, stream));
                MUST(cudaStreamSynchronize(stream));
                MUST(last != index);
            }
        });
    }
    for (std::thread &thread : all) thread.join();
    SHOW(used(default_pool()));
}

int main(int argc, char **argv) {
    return run_scenario(argc, argv,
                        {SCENARIO(no_waits), SCENARIO(other_frees), SCENARIO(counters), SCENARIO(threshold),
                         SCENARIO(pools), SCENARIO(left_to_the_driver), SCENARIO(captures), SCENARIO(pointers),
                         SCENARIO(errors), SCENARIO(reset), SCENARIO(threads)});
}
