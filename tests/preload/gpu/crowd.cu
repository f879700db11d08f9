// Four processes fill their caches. Then, one after another, they take 95% of the card between them.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.cuh"

constexpr int PROCESSES = 4;

static void work(int rank, pthread_barrier_t *barrier) {
    size_t free, total;
    alarm(60);
    MUST(cudaFree(nullptr));
    pthread_barrier_wait(barrier);
    MUST(cudaMemGetInfo(&free, &total));
    // The contexts count towards the 95%.
    size_t share = (free - total / 20) / PROCESSES;
    pthread_barrier_wait(barrier);
    for (size_t bytes = 20 * MiB; bytes < total / 100; bytes += bytes / 10) MUST(cudaFree(device_block(bytes)));
    for (int turn = 0; turn < PROCESSES; turn++) {
        pthread_barrier_wait(barrier);
        for (size_t left = share, step = 0; turn == rank && left > 0; step++) {
            size_t bytes = std::min(left, (100 + step * 74 % 400) * MiB);
            MUST(cudaFree(device_block(bytes / 2 + 1)));
            device_block(bytes);
            left -= bytes;
        }
    }
    pthread_barrier_wait(barrier);
}

int main() {
    auto *barrier = (pthread_barrier_t *)mmap(nullptr, sizeof(pthread_barrier_t), PROT_READ | PROT_WRITE,
                                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &shared, PROCESSES);
    for (int rank = 0; rank < PROCESSES; rank++)
        if (fork() == 0) return work(rank, barrier), 0;
    int fitted = 0;
    for (int status; wait(&status) > 0;) fitted += status == 0;
    SHOW(fitted);
    return fitted != PROCESSES;
}
