/* Usage: two_gpus ENTRANCE SCENARIO. Copies between GPUs, with no peer access enabled. */
#include <string.h>

#include "gpu.h"

static char *filled_block(int device, int byte) {
  char *block;
  gpu_select(device);
  MUST(gpu.allocate(&block, 4 * MiB) || gpu.fill(block, byte, 512, NULL) || gpu.synchronize());
  return block;
}

static void copy_and_show(char *to, char *from) {
  void *stream;
  MUST(gpu.create_stream(&stream, 1) || gpu_copy(to, from, 512, stream) || gpu.synchronize());
  SHOW(to[511]);
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  gpu_open(argv[1]);
  char *first = filled_block(0, 1);
  if (strcmp(argv[2], "before_allocating") == 0) {
    gpu_select(1);
    copy_and_show(first + MiB, first);
    return 0;
  }
  char *second = filled_block(1, 2);
  copy_and_show(second + MiB, first);
  gpu_select(0);
  copy_and_show(first + MiB, second);
}
