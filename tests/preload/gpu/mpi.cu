// Two ranks swap device buffers and check them, across free, reuse and trim.
// With -DLINKED the buffers come from vralloc's C interface, else from cudaMalloc.
#include <mpi.h>

#include "common.cuh"

#ifdef LINKED
#include <vralloc.h>
constexpr vralloc_device GPU = {VRALLOC_GPU, VRALLOC_CURRENT};

static void *take(size_t bytes) {
    vralloc_block block;
    MUST(vralloc_allocate(GPU, bytes, nullptr, &block));
    return block.ptr;
}
static void give(void *block) { MUST(vralloc_free(block)); }
static void trim() { MUST(vralloc_trim(GPU, 0)); }
#else
static void *take(size_t bytes) { return device_block(bytes); }
static void give(void *block) { MUST(cudaFree(block)); }
// A request that fails makes the preload give its cache back.
static void trim() {
    void *block;
    MUST(cudaMalloc(&block, size_t(1) << 40) != cudaErrorMemoryAllocation);
    cudaGetLastError();
}
#endif

int main(int argc, char **argv) {
    int rank, wrong = 0, all_wrong;
    MUST(cudaFree(nullptr));
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const size_t sizes[] = {1000, 300000, 3 * MiB, 3 * MiB, 24 * MiB, 5 * MiB, 40 * MiB};
    for (int round = 0; round < 28; round++) {
        size_t bytes = sizes[round % 7];
        void *out = take(bytes), *between = take(sizes[round % 5]), *in = take(bytes);
        fill(out, bytes, 2 * round + rank + 1);
        fill(in, bytes, 0);
        MUST(MPI_Sendrecv(out, bytes, MPI_BYTE, !rank, 0, in, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD,
                          MPI_STATUS_IGNORE));
        wrong += !holds(in, bytes, 2 * round + !rank + 1);
        for (void *block : {out, in, between}) give(block);
        if (round % 5 == 4) trim();
    }
    MPI_Reduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) SHOW(all_wrong);
    MPI_Finalize();
}
