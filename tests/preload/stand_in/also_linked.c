/* A program that calls both the driver and vralloc, and expects one set of statistics. */
#include <vralloc.h>

#include "gpu.h"

int main(void) {
  gpu_open("linked");
  gpu_select(0);
  char *plain;
  vralloc_block block;
  vralloc_device device = {VRALLOC_GPU, 0};
  vralloc_stats stats = {.struct_size = sizeof stats};
  MUST(gpu.allocate(&plain, 4 * MiB) || vralloc_allocate(device, 8 * MiB, NULL, &block));
  MUST(vralloc_stats_get(device, &stats));
  CHECK(stats.requested_bytes.current == 12 * MiB);

  /* What either side has cached is there for the other. */
  MUST(gpu.free(plain) || vralloc_free(block.ptr) || gpu.allocate(&plain, 4096 * MiB));
  MUST(gpu.free(plain) || gpu.allocate(&plain, 40 * MiB) || gpu.free(plain));
  MUST(vralloc_allocate(device, 4096 * MiB, NULL, &block));
}
