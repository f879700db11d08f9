// Fills the card, and then asks for 1 GiB more in the way that its argument names.
#include <cuda.h>

#include "common.cuh"

constexpr size_t kChunk = 256 * MiB;

__global__ void add_one(char *block, size_t bytes) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes; i += gridDim.x * blockDim.x) block[i]++;
}

template <class Take> static void overfill(Take take) {
    std::vector<char *> chunks(free_memory() / kChunk + 4);
    for (char *&chunk : chunks) MUST(take(&chunk));
    // The kernel is loaded only now, and that needs memory too.
    for (char *chunk : chunks) {
        MUST(cudaMemset(chunk, 6, kChunk));
        add_one<<<1024, 256>>>(chunk, kChunk);
    }
    MUST(cudaGetLastError());
    SHOW(holds(chunks.front(), kChunk, 7) && holds(chunks.back(), kChunk, 7));
}

static void plain() {
    overfill([](char **chunk) { return cudaMalloc(chunk, kChunk); });
}

static void pitched() {
    size_t pitch;
    overfill([&](char **chunk) { return cudaMallocPitch(chunk, &pitch, MiB - 1, kChunk / MiB); });
}

static void ordered() {
    overfill([](char **chunk) { return cudaMallocAsync(chunk, kChunk, 0); });
}

static void own_pool() {
    MUST(cudaFree(nullptr));
    CUdeviceptr next;
    MUST(cuMemAddressReserve(&next, size_t(1) << 40, 0, 0, 0));
    overfill([&](char **chunk) {
        CUmemAllocationProp kind{};
        kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
        kind.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
        const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        CUmemGenericAllocationHandle page;
        if (CUresult status = cuMemCreate(&page, kChunk, &kind, 0)) return status;
        MUST(cuMemMap(next, kChunk, 0, page, 0) || cuMemRelease(page) || cuMemSetAccess(next, kChunk, &access, 1));
        *chunk = reinterpret_cast<char *>(next);
        next += kChunk;
        return CUDA_SUCCESS;
    });
}

int main(int argc, char **argv) {
    return run_scenario(argc, argv, {SCENARIO(plain), SCENARIO(pitched), SCENARIO(ordered), SCENARIO(own_pool)});
}
