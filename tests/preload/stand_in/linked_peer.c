/* A program that opens a peer for vralloc's blocks, and then for its plain ones. */
#include <pthread.h>
#include <unistd.h>
#include <vralloc.h>

#include "gpu.h"

int cuCtxGetCurrent(void **), cuCtxEnablePeerAccess(void *, unsigned);
enum { ALREADY_ENABLED = 704 };

static void *release_soon(void *gate) {
  usleep(30000);
  stand_in_release((intptr_t)gate);
  return NULL;
}

int main(void) {
  gpu_open("linked");
  gpu_select(0);
  char *plain;
  void *owner, *stream;
  MUST(cuCtxGetCurrent(&owner) || gpu.allocate(&plain, 4 * MiB));
  gpu_select(1);
  MUST(vralloc_peer_enable((vralloc_device){VRALLOC_GPU, 1}, (vralloc_device){VRALLOC_GPU, 0}));
  CHECK(cuCtxEnablePeerAccess(owner, 0) == ALREADY_ENABLED);

  pthread_t releaser;
  MUST(gpu.create_stream(&stream, 1));
  intptr_t gate = stand_in_hold(stream);
  MUST(gpu.fill(plain, 1, 512, stream) || pthread_create(&releaser, NULL, release_soon, (void *)gate));
  MUST(gpu.free(plain));
  /* The stand-in lets the host read a cached block. */
  CHECK(plain[0] == 1);
  MUST(pthread_join(releaser, NULL));
}
